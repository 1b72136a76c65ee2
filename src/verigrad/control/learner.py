"""The update of a control policy: a minibatch's loss, and a round's optimiser steps and running statistics."""

from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import torch
from torch.distributions import Distribution

from verigrad.algorithms.adversary import RobustKl, pgd, robust_kl, uniform_noise
from verigrad.algorithms.gae import explained_variance
from verigrad.algorithms.losses import ClippedLoss, kl_k3, policy_loss, value_loss
from verigrad.algorithms.optimizer import Optimizer, summarise
from verigrad.algorithms.robustness import Strength
from verigrad.control.networks import ControlPolicy, one_thread
from verigrad.control.settings import Adversary, ControlPipeline, ControlPpo
from verigrad.store.tables import as_array
from verigrad.types import Row, Stats, Weights
from verigrad.util.hashing import derive_seed

_COLUMNS = ("observation", "discounted_return", "action", "sampler_logprob", "value", "advantage", "target")


class Steps(NamedTuple):
    states: torch.Tensor
    actions: torch.Tensor
    old_logprobs: torch.Tensor
    old_values: torch.Tensor
    advantages: torch.Tensor
    targets: torch.Tensor

    def take(self, rows: torch.Tensor | slice) -> "Steps":
        return Steps(*(part[rows] for part in self))


class Attack(NamedTuple):
    settings: Adversary
    strength: Strength
    generator: torch.Generator


class Loss(NamedTuple):
    total: torch.Tensor
    stats: Stats
    kl_method: str | None = None


def minibatch_loss(policy: ControlPolicy, steps: Steps, settings: ControlPpo, attack: Attack | None = None) -> Loss:
    """PPO's terms, and under SA-PPO the robust KL. The rows come shuffled, so the first ones are those to attack."""
    if not len(steps.states):
        return Loss(policy.value(steps.states).sum(), {})
    if len(advantages := steps.advantages) > 1:
        steps = steps._replace(advantages=(advantages - advantages.mean()) / (advantages.std() + 1e-8))
    if attack is None:
        return _ppo_loss(policy, steps, steps.states, settings)

    attacked = steps.take(slice(count := attack.settings.attacked_of(len(advantages))))
    perturbed = attacked.states + find_shift(policy, attacked, settings, attack)
    replaces = attack.settings.objective == "policy_loss"
    total, stats, _ = _ppo_loss(
        policy, steps, torch.cat([perturbed, steps.states[count:]]) if replaces else steps.states, settings
    )
    kl = kl_between(policy, attacked.states, perturbed)
    penalty = attack.strength.robust_kl_coef * kl.mean
    figures = {
        "loss": stats["loss"] + penalty.item(),
        "sa_ppo/adversarial_ratio": count / len(advantages),
        "sa_ppo/kl_divergence": kl.mean.item(),
        "sa_ppo/robust_kl_penalty": penalty.item(),
    }
    return Loss(total + penalty, stats | figures, kl.method)


def kl_between(policy: ControlPolicy, states: torch.Tensor, perturbed: torch.Tensor) -> RobustKl:
    with torch.no_grad():
        clean = policy.distribution(states)
    return robust_kl(clean, policy.distribution(perturbed))


def find_shift(policy: ControlPolicy, steps: Steps, settings: ControlPpo, attack: Attack) -> torch.Tensor:
    with torch.no_grad():
        clean = policy.distribution(steps.states)

    def harm(shift: torch.Tensor) -> torch.Tensor:
        perturbed = policy.distribution(steps.states + shift)
        if attack.settings.objective == "kl":
            return robust_kl(clean, perturbed).per_row.sum()
        return _clipped(perturbed, steps, settings)[1].per_token.sum()

    radius = attack.strength.epsilon
    start = uniform_noise(steps.states.shape, radius, attack.generator)
    return pgd(harm, start, radius, attack.strength.pgd_steps, attack.settings.step_size * radius)


def _clipped(distribution: Distribution, steps: Steps, settings: ControlPpo) -> tuple[torch.Tensor, ClippedLoss]:
    logprobs = distribution.log_prob(steps.actions)
    return logprobs, policy_loss(logprobs - steps.old_logprobs, steps.advantages, settings.eps_low, settings.eps_high)


def _ppo_loss(policy: ControlPolicy, steps: Steps, seen: torch.Tensor, settings: ControlPpo) -> Loss:
    """The actor is given `seen`, and the critic always the true states."""
    distribution = policy.distribution(seen)
    logprobs, actors = _clipped(distribution, steps, settings)
    critics = value_loss(policy.value(steps.states), steps.old_values, steps.targets, settings.value_clip)
    with torch.set_grad_enabled(bool(settings.entropy_coef)):
        entropy = distribution.entropy().mean()
    critics_loss = critics.per_token.mean()
    total = actors.per_token.mean() + settings.value_coef * critics_loss - settings.entropy_coef * entropy
    return Loss(
        total,
        {
            "loss": total.item(),
            "value_loss": critics_loss.item(),
            "entropy": entropy.item(),
            "kl": kl_k3(steps.old_logprobs, logprobs.detach()).mean().item(),
            "clip_fraction": actors.clipped.count_nonzero().item() / len(seen),
            "value_clip_fraction": critics.clipped.count_nonzero().item() / len(seen),
        },
    )


class ControlLearner:
    device = torch.device("cpu")

    def __init__(self, policy: ControlPolicy, config: ControlPipeline) -> None:
        self.policy, self.config = policy, config
        self.optimizer = Optimizer(policy.parameters, config.training, eps=1e-5, fused=True)
        self.version = 0
        self.average: Weights | None = None

    @one_thread()
    def train(self, round_number: int, batch: pa.Table) -> Row:
        """Take a round's optimiser steps, and return their means."""
        config, policy, training = self.config, self.policy, self.config.training
        if not len(batch):
            return summarise([], config)
        observations, discounted, *rest = (torch.from_numpy(as_array(batch, name)) for name in _COLUMNS)
        steps = Steps(policy.normalise(observations), *rest)
        with torch.no_grad():
            gap = (policy.distribution(steps.states).log_prob(steps.actions) - steps.old_logprobs).abs().max().item()
        figures: Row = {"logprob_gap": gap, "explained_variance": explained_variance(steps.old_values, steps.targets)}
        # Two streams, so that PPO and SA-PPO shuffle alike.
        order = torch.Generator().manual_seed(derive_seed(config.seed, "minibatches", round_number))
        noise = torch.Generator().manual_seed(derive_seed(config.seed, "attack", round_number))
        attack = None
        if config.robustness:
            attack = Attack(config.robustness, config.robustness.strength_in(config, round_number), noise)
            figures |= attack.strength.figures

        taken: list[Row] = []
        steps_a_round = training.epochs * training.minibatches
        for _ in range(training.epochs):
            for rows in torch.randperm(len(batch), generator=order).tensor_split(training.minibatches):
                self.optimizer.zero_grad()
                loss = minibatch_loss(policy, steps.take(rows), config.algorithm, attack)
                loss.total.backward()
                update = (round_number - 1) * steps_a_round + len(taken)
                taken.append(loss.stats | self.optimizer.step(update, config.planned_rounds * steps_a_round))
                figures["sa_ppo/kl_method"] = loss.kl_method
        self.version += len(taken)

        # Only now, so that the whole round was sampled and trained under one normalisation.
        if config.environment.normalize_observations:
            policy.model.observations.add(observations)
        policy.model.returns.add(discounted)
        return summarise(taken, config) | figures

    def update_average(self, *, has_moved: bool) -> None:
        """A control run keeps none."""

    def checkpoint(self) -> dict[str, Weights]:
        return self.optimizer.checkpoint() | {"statistics": dict(self.policy.model.named_buffers())}

    def restore(self, tensors: dict[str, Weights]) -> Weights:
        self.optimizer.restore(tensors)
        self.policy.model.load_state_dict(tensors["statistics"], strict=False)
        return tensors["best"]

    def read_weights(self, folder: Path) -> Weights:
        return self.policy.read(folder)

    def describe(self) -> Row:
        return {"device": "cpu", "dtype": "float32"}
