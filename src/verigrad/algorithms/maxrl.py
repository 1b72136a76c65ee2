"""MaxRL (Tajwar et al., 2026): raise the logarithm of each task's pass rate, so a rare success counts for much."""

from __future__ import annotations

from typing import TYPE_CHECKING

from verigrad.algorithms.batch import MicroBatch
from verigrad.algorithms.grpo import Grpo
from verigrad.algorithms.losses import ClippedLoss
from verigrad.config.values import NotNegative

if TYPE_CHECKING:
    from torch import Tensor

# Sums of rewards that are meant to be equal can differ by this much, and the division would make a success of it.
_ROUNDING = 1e-9


class Maxrl(Grpo):
    name: str = "maxrl"
    beta: NotNegative = 0.0
    # The paper's control variate. Without it a group's worst answers have no gradient, and are never computed.
    subtract_mean: bool = False

    @property
    def advantages_cancel(self) -> bool:
        return self.subtract_mean

    def advantages(self, rewards: Tensor) -> Tensor:
        # The paper's rewards are 0 and 1. Counted from the group's lowest, any others serve too.
        above = rewards - rewards.min()
        return above / above.mean() - float(self.subtract_mean) if above.max() > _ROUNDING else 0 * above

    def surrogate(self, batch: MicroBatch) -> ClippedLoss:
        # A clip would drop a rare success once the round's earlier updates had made it a little likelier.
        return ClippedLoss(-batch.advantages * batch.logprobs, batch.logprobs.new_zeros(batch.logprobs.shape).bool())
