"""What the learner hands an algorithm: the round that it is in, and one micro-batch at a time."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from verigrad.algorithms.losses import Aggregation, truncated_weight
from verigrad.types import AggregationMode, Episode, Stats, Weights
from verigrad.util.errors import suggest

if TYPE_CHECKING:
    from torch import Tensor

    from verigrad.config.text_settings import TextSettings
    from verigrad.model.logprobs import Predictions
    from verigrad.model.policy import Policy
    from verigrad.util.memory import TokenBudget


@dataclass
class Round:
    """What stays the same through a round's updates."""

    config: TextSettings
    policy: Policy
    # The weights that the phase began with, and their moving average if the run keeps one.
    reference: Weights
    average: Weights | None
    # What the algorithm's `make_state` gave.
    state: dict[str, Any]
    budget: TokenBudget
    metrics: Collection[str]
    stats: Stats = field(default_factory=dict)

    def reference_logprobs(self, episodes: Sequence[Episode]) -> list[list[float]]:
        """Of each episode's tokens, under the weights that the phase began with."""
        from verigrad.model.micro_batches import logprobs_of

        exchanges = [episode.exchange for episode in episodes]
        with self.policy.using(self.reference):
            return logprobs_of(self.policy, exchanges, self.config.sampler.temperature, self.budget)

    def log(self, name: str, value: float | Tensor) -> None:
        """Record a figure of the whole round."""
        self.stats[name] = _as_figure(name, value, self.metrics)


class MicroBatch:
    """Some episodes of one optimiser step. Its tensors are [B, T], over the model's own tokens, and zero past those."""

    def __init__(
        self, this_round: Round, episodes: Sequence[Episode], minibatch: Sequence[Episode], token_budget: int
    ) -> None:
        self.round = this_round
        self.episodes = episodes
        # All of the step's episodes, with those that are masked or not computed.
        self.minibatch = minibatch
        self.token_budget = token_budget
        self.temperature = this_round.config.sampler.temperature
        self.stats: Stats = {}
        self._exchanges = [episode.exchange for episode in episodes]

    @cached_property
    def predictions(self) -> Predictions:
        """The policy's one pass over these episodes."""
        return self.round.policy.predict(self._exchanges)

    @cached_property
    def logprobs(self) -> Tensor:
        """Of the completions' tokens under the policy, with a gradient."""
        return self.predictions.scores(self.temperature).logprobs

    @cached_property
    def entropy(self) -> Tensor:
        """Of the policy's distribution before each token. Read before `logprobs`, it gives both for the cost of one."""
        logprobs, entropy = self.predictions.scores(self.temperature, entropy=True)
        assert entropy is not None
        vars(self).setdefault("logprobs", logprobs)
        return entropy

    @cached_property
    def reference_logprobs(self) -> Tensor:
        """Under the weights that the phase began with. Reading it before `logprobs` saves memory."""
        import torch

        policy = self.round.policy
        if policy.is_sharded and "predictions" in vars(self):
            raise ValueError("with model.parallel: fsdp, read reference_logprobs before logprobs and entropy")
        with torch.no_grad(), policy.using(self.round.reference):
            return policy.score(self._exchanges, self.temperature).logprobs

    @cached_property
    def old_logprobs(self) -> Tensor:
        """Under the policy as it was before the round's first update."""
        return self.padded([episode.old_logprobs or () for episode in self.episodes])

    @cached_property
    def sampler_weights(self) -> Tensor:
        """Truncated importance weights, which correct for a sampler that is not the trainer's own model."""
        cap = self.round.config.tis_cap
        if cap is None:
            return self.mask.float()
        sampled = self.padded([episode.sampler_logprobs or () for episode in self.episodes])
        return truncated_weight(self.old_logprobs, sampled, cap)

    @cached_property
    def advantages(self) -> Tensor:
        """[B, 1], or [B, T] if `prepare` gave each token one."""
        if "advantage" in self.episodes[0].per_token:
            return self.per_token("advantage")
        return self.padded([[episode.advantage or 0.0] for episode in self.episodes])

    @cached_property
    def mask(self) -> Tensor:
        """True at the completions' tokens."""
        return self.padded([[1.0] * len(episode.own_ids) for episode in self.episodes]).bool()

    def per_token(self, name: str) -> Tensor:
        """The values that `prepare` left in each episode's `per_token`."""
        return self.padded([episode.per_token[name] for episode in self.episodes])

    def padded(self, rows: Sequence[Sequence[float] | Tensor]) -> Tensor:
        import torch

        tensors = [torch.as_tensor(row, dtype=torch.float32) for row in rows]
        return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True).to(self.round.policy.model.device)

    def aggregation(self, mode: AggregationMode, lengths: Sequence[int] | None = None) -> Aggregation:
        """A mean over the whole step. `lengths` says how many tokens of each of its episodes count."""
        if lengths is None:
            lengths = [len(episode.own_ids) * episode.in_loss for episode in self.minibatch]
        return Aggregation.for_step(mode, lengths, self.round.config.most_own_tokens)

    def token_mean(self, values: Tensor) -> Tensor:
        """This micro-batch's part of the mean over all of the step's tokens."""
        return self.aggregation("token_mean")(values, self.mask)

    def sequence_mean(self, values: Tensor) -> Tensor:
        """This micro-batch's part of the mean, over the step's episodes, of each one's mean over its tokens."""
        return self.aggregation("sequence_mean")(values, self.mask)

    def log(self, name: str, value: float | Tensor) -> None:
        """Add to a figure of the step. Like the loss, it is summed over micro-batches and ranks."""
        self.stats[name] = self.stats.get(name, 0.0) + _as_figure(name, value, self.round.metrics)


def _as_figure(name: str, value: float | Tensor, metrics: Collection[str]) -> float:
    if name != "loss" and name not in metrics:
        raise ValueError(f"'{name}' is logged, but is not among the class's `metrics`. {suggest(name, metrics)}")
    if math.prod(getattr(value, "shape", ())) != 1:
        raise ValueError(f"'{name}' should be logged as one number. Reduce it first, as batch.token_mean(values) does.")
    return float(value if isinstance(value, int | float) else value.item())
