"""The terms that several losses share, and how per-token values become one number. All are pure functions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from verigrad.types import AggregationMode, Metric

if TYPE_CHECKING:
    from torch import Tensor

_MAX_LOG_RATIO = 20.0
VALUE_LOSS = Metric("Value loss", "It falls as the critic learns to foresee the reward.")


class ClippedLoss(NamedTuple):
    per_token: Tensor
    clipped: Tensor


@dataclass(frozen=True)
class Aggregation:
    """Reduces per-token values to one number.

    The denominator is that of the whole optimiser step, so the micro-batches' results add up to the same total
    however the step is cut.
    """

    mode: AggregationMode
    denominator: int

    @classmethod
    def for_step(cls, mode: AggregationMode, lengths: Sequence[int], max_length: int) -> Aggregation:
        """`lengths` has every episode of the step, with zero for one that is masked."""
        if mode == "constant_length":
            return cls(mode, len(lengths) * max_length)
        return cls(mode, sum(lengths) if mode == "token_mean" else sum(length > 0 for length in lengths))

    def __call__(self, values: Tensor, mask: Tensor) -> Tensor:
        row_totals = values.where(mask, 0).sum(-1)
        if self.mode == "sequence_mean":
            row_totals = row_totals / mask.sum(-1).clamp(min=1)
        return row_totals.sum() / max(self.denominator, 1)


def ratio_of(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO).exp()


def policy_loss(
    log_ratio: Tensor, advantages: Tensor, eps_low: float, eps_high: float, dual_clip: float | None = None
) -> ClippedLoss:
    """PPO's clipped surrogate. `log_ratio` is the new log-probability less the old one."""
    ratio = ratio_of(log_ratio)
    free = -advantages * ratio
    limited = -advantages * ratio.clamp(1 - eps_low, 1 + eps_high)
    per_token = free.maximum(limited)
    if dual_clip is not None:
        per_token = per_token.minimum(-advantages * dual_clip).where(advantages < 0, per_token)
    return ClippedLoss(per_token, limited > free)


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float | None) -> ClippedLoss:
    """Half of a critic's squared error. With `clip`, moving further than that from the old value gains nothing."""
    free = (values - returns) ** 2
    limited = free if clip is None else (values.clamp(old_values - clip, old_values + clip) - returns) ** 2
    return ClippedLoss(0.5 * (free if clip is None else free.maximum(limited)), limited > free)


def truncated_weight(old_logprobs: Tensor, sampler_logprobs: Tensor, cap: float) -> Tensor:
    """How much likelier the trainer finds each token than its sampler did, up to `cap`."""
    return ratio_of(old_logprobs - sampler_logprobs).clamp(max=cap).detach()


def kl_k3(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """An estimate of KL(policy || reference) from the sampled token that is never negative."""
    log_ratio = (reference_logprobs - logprobs).clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)
    return (log_ratio.exp() - log_ratio - 1).clamp(-10, 10)
