"""The update of a control policy: its networks on a round's batch, and then its running statistics."""

from pathlib import Path

import pyarrow as pa
import torch

from verigrad.algorithms.gae import explained_variance
from verigrad.algorithms.optimizer import Optimizer, summarise
from verigrad.control.arrays import as_array
from verigrad.control.loss import Attack, Steps, minibatch_loss
from verigrad.control.networks import ControlPolicy, one_thread
from verigrad.control.settings import ControlPipeline
from verigrad.types import Row, Weights
from verigrad.util.hashing import derive_seed

_COLUMNS = ("observation", "discounted_return", "action", "sampler_logprob", "value", "advantage", "target")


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

    def restore(self, tensors: dict[str, Weights]) -> None:
        self.optimizer.restore(tensors)
        self.policy.model.load_state_dict(tensors["statistics"], strict=False)

    def read_weights(self, folder: Path) -> Weights:
        return self.policy.read(folder)

    def describe(self) -> Row:
        return {"device": "cpu", "dtype": "float32"}
