"""CISPO (MiniMax, 2025): cap a token's importance weight, where PPO's clip would drop its gradient."""

from typing import Annotated

from pydantic import Field

from verigrad.algorithms.batch import MicroBatch
from verigrad.algorithms.grpo import Grpo
from verigrad.algorithms.losses import ClippedLoss, ratio_of
from verigrad.config.values import NotNegative, Number
from verigrad.types import AggregationMode


class Cispo(Grpo):
    name: str = "cispo"
    max_ratio: Annotated[Number, Field(ge=1)] = 5.0
    aggregation: AggregationMode = "token_mean"
    beta: NotNegative = 0.0

    def surrogate(self, batch: MicroBatch) -> ClippedLoss:
        ratio = ratio_of(batch.logprobs - batch.old_logprobs).detach()
        return ClippedLoss(-ratio.clamp(max=self.max_ratio) * batch.advantages * batch.logprobs, ratio > self.max_ratio)
