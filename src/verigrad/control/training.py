"""Stage 5 of a control pipeline: update the networks on a round's batch, and then the running statistics."""

from collections.abc import Iterator

import pyarrow as pa
import torch

from verigrad.algorithms.attack_schedule import strength_in
from verigrad.algorithms.optimising import summarise, take_steps
from verigrad.algorithms.ppo import Estimate, explained_variance
from verigrad.algorithms.steps import Stats
from verigrad.control.arrays import as_array
from verigrad.control.loss import Attack, Steps, minibatch_loss
from verigrad.control.networks import one_thread
from verigrad.control.runtime import ControlRuntime
from verigrad.store.tables import make_table
from verigrad.types import Row
from verigrad.util.hashing import derive_seed

_COLUMNS = ("observation", "discounted_return", "action", "sampler_logprob", "value", "advantage", "target")


@one_thread()
def train(runtime: ControlRuntime, round_number: int, batch: pa.Table) -> pa.Table:
    config, policy, training = runtime.config, runtime.policy, runtime.config.training
    if not len(batch):
        return make_table("update", [summarise([], config)], "control")
    observations, discounted, *rest = (torch.from_numpy(as_array(batch, name)) for name in _COLUMNS)
    steps = Steps(policy.normalise(observations), *rest)
    # Two streams, so that PPO and SA-PPO shuffle alike.
    order, noise = (
        torch.Generator().manual_seed(derive_seed(config.seed, use, round_number)) for use in ("minibatches", "attack")
    )
    attack = Attack(config.robustness, strength_in(config, round_number), noise) if config.robustness else None
    with torch.no_grad():
        gap = (policy.distribution(steps.states).log_prob(steps.actions) - steps.old_logprobs).abs().max().item()
    figures: Row = {
        "logprob_gap": gap,
        "explained_variance": explained_variance([Estimate(steps.old_values, steps.advantages, steps.targets)]),
        **(attack.strength.figures if attack else {}),
    }

    def gradients() -> Iterator[Stats]:
        for _ in range(training.epochs):
            for rows in torch.randperm(len(batch), generator=order).tensor_split(training.minibatches):
                runtime.optimizer.zero_grad()
                loss = minibatch_loss(policy, steps.take(rows), config.algorithm, attack)
                loss.total.backward()
                figures["sa_ppo/kl_method"] = loss.kl_method
                yield loss.stats

    applied = take_steps(
        runtime.optimizer, gradients(), config, round_number - 1, training.epochs * training.minibatches
    )
    runtime.policy_version += len(applied)
    # Only now, so that the whole round was sampled and trained under one normalisation.
    if config.environment.normalize_observations:
        policy.model.observations.add(observations)
    policy.model.returns.add(discounted)
    return make_table("update", [summarise(applied, config) | figures], "control")
