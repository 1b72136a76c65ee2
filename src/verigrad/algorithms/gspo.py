"""GSPO (Zheng et al., 2025): GRPO with one ratio for a whole answer, the geometric mean of its tokens' ratios."""

from verigrad.algorithms.batch import MicroBatch
from verigrad.algorithms.grpo import Grpo
from verigrad.algorithms.losses import ClippedLoss, policy_loss
from verigrad.config.values import Fraction, NotNegative


class Gspo(Grpo):
    name: str = "gspo"
    # The paper's. A mean over an answer moves far less than one token's ratio does.
    eps_low: Fraction = 3e-4
    eps_high: NotNegative = 4e-4
    beta: NotNegative = 0.0

    not_inherited = frozenset({"eps_low", "eps_high"})

    def surrogate(self, batch: MicroBatch) -> ClippedLoss:
        log_ratio = (batch.logprobs - batch.old_logprobs).sum(-1, keepdim=True) / batch.mask.sum(-1, keepdim=True)
        return policy_loss(log_ratio, batch.advantages, self.eps_low, self.eps_high, self.dual_clip)
