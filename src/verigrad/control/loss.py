"""The loss of one minibatch of steps: PPO's terms, and under SA-PPO an attack and the robust KL."""

from typing import NamedTuple

import torch
from torch.distributions import Distribution

from verigrad.algorithms.adversary import RobustKl, pgd, robust_kl, uniform_noise
from verigrad.algorithms.losses import ClippedLoss, kl_k3, policy_loss, value_loss
from verigrad.algorithms.robustness import Strength
from verigrad.control.networks import ControlPolicy
from verigrad.control.settings import Adversary, ControlPpo
from verigrad.types import Stats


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
    """The rows come shuffled, so the first ones are the ones to attack."""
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
