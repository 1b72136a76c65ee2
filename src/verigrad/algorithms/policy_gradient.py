"""What GRPO and PPO share: the clipped loss, the KL penalty, the entropy bonus, and shaping for length."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from verigrad.algorithms.algorithm import Algorithm, Group
from verigrad.algorithms.batch import MicroBatch
from verigrad.algorithms.losses import ClippedLoss, kl_k3, policy_loss
from verigrad.algorithms.robustness import OptionalRobustness, Robustness
from verigrad.config.text_settings import TextSettings
from verigrad.config.values import CountOrZero, Fraction, NotNegative, Number
from verigrad.types import AggregationMode, Episode, Metric

if TYPE_CHECKING:
    from torch import Tensor


class PolicyGradient(Algorithm):
    eps_low: Fraction = 0.2
    eps_high: NotNegative = 0.2
    dual_clip: Annotated[Number, Field(gt=1)] | None = None
    aggregation: AggregationMode = "sequence_mean"
    beta: NotNegative = 0.01
    entropy_coef: NotNegative = 0.0
    overlong_filtering: bool = False
    overlong_punishment: bool = False
    overlong_cache: CountOrZero | None = None
    robustness: OptionalRobustness = None

    metrics = {"kl": Metric(), "clip_fraction": Metric()}

    def shape(self, group: Group, config: TextSettings) -> list[Episode]:
        limit, cache = config.most_own_tokens, self.overlong_cache_of(config)
        shaped = []
        for episode in super().shape(group, config):
            if self.overlong_punishment and episode.shaped_reward is not None:
                penalty = overlong_penalty(len(episode.own_ids), limit, cache)
                episode = replace(episode, shaped_reward=episode.shaped_reward + penalty)
            if self.overlong_filtering and episode.stop_reason == "length":
                episode = replace(episode, in_loss=False)
            shaped.append(episode)
        return shaped

    def overlong_cache_of(self, config: TextSettings) -> int:
        """A fifth of the limit unless stated, as in DAPO's published settings."""
        return max(1, config.most_own_tokens // 5) if self.overlong_cache is None else self.overlong_cache

    def loss(self, batch: MicroBatch) -> Tensor:
        reference = batch.reference_logprobs if self.beta else None
        entropy = batch.entropy if self.entropy_coef else None
        per_token, clipped = self.surrogate(batch)
        per_token = per_token * batch.sampler_weights
        batch.log("clip_fraction", batch.token_mean(clipped.float()))
        if reference is not None:
            kl = kl_k3(batch.logprobs, reference)
            per_token = per_token + self.beta * kl
            batch.log("kl", batch.token_mean(kl))
        if entropy is not None:
            per_token = per_token - self.entropy_coef * entropy
        return batch.aggregation(self.aggregation)(per_token, batch.mask)

    def surrogate(self, batch: MicroBatch) -> ClippedLoss:
        """Each token's loss from its advantage, and whether it was clipped."""
        log_ratio = batch.logprobs - batch.old_logprobs
        return policy_loss(log_ratio, batch.advantages, self.eps_low, self.eps_high, self.dual_clip)

    @property
    def attack(self) -> Robustness | None:
        return self.robustness

    def conflicts(self, config: TextSettings) -> dict[str, str]:
        limit = config.most_own_tokens
        if (self.overlong_cache or 0) > limit:
            name = "the most tokens of an episode" if config.has_turns else "sampler.max_new_tokens"
            return {"overlong_cache": f"it is over {name} ({limit})"}
        return {}


def overlong_penalty(length: int, max_length: int, cache_length: int) -> float:
    """DAPO's soft punishment: zero until the last `cache_length` tokens, then a line down to -1 at `max_length`."""
    if length > max_length:
        return -1.0
    over = length - (max_length - cache_length)
    return -over / cache_length if over > 0 else 0.0
