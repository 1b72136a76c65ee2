"""The gradient of one optimiser step of GRPO or DAPO. SDPO's blend and PPO use the same terms."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from verigrad.algorithms.losses import kl_k3, policy_loss
from verigrad.algorithms.steps import Experience, Stats, aggregation_over, each_own_piece, mask_of, padded
from verigrad.model.logprobs import Exchange, Scores
from verigrad.model.policy import Policy
from verigrad.types import AggregationMode, Weights


@dataclass(frozen=True)
class Objective:
    temperature: float
    max_length: int
    aggregation: AggregationMode
    eps_low: float
    eps_high: float
    dual_clip: float | None = None
    beta: float = 0.0
    entropy_coef: float = 0.0
    # With it, every row has its sampler's log-probabilities.
    tis_cap: float | None = None

    def has_gradient_from(self, row: Experience) -> bool:
        """A row with no advantage counts in the denominator, but needs computing only for the other terms."""
        return row.in_loss and bool(row.advantage or self.beta or self.entropy_coef)


class PolicyTerms:
    """One step's clipped loss, KL penalty and entropy bonus, a micro-batch at a time."""

    def __init__(self, objective: Objective, step: Sequence[Experience]) -> None:
        lengths = [len(row.exchange.completion_ids) * row.in_loss for row in step]
        self.aggregate = aggregation_over(objective.aggregation, lengths, objective.max_length)
        self.token_mean = aggregation_over("token_mean", lengths)
        self.stats: Stats = defaultdict(float)
        self._objective = objective

    def reference_logprobs(self, policy: Policy, reference: Weights, rows: Sequence[Experience]) -> torch.Tensor | None:
        """Call it before the policy's own pass, whose graph holds on to the weights."""
        if not self._objective.beta:
            return None
        with torch.no_grad(), policy.using(reference):
            return policy.score([row.exchange for row in rows], self._objective.temperature).logprobs

    def loss(
        self,
        rows: Sequence[Experience],
        scores: Scores,
        reference_logprobs: torch.Tensor | None,
        advantages: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Every token has its row's advantage, unless `advantages` gives [B, T] of them."""
        objective, (logprobs, entropy) = self._objective, scores
        mask = mask_of([row.exchange for row in rows], logprobs.device)
        per_token, clipped = policy_loss(
            logprobs,
            padded([row.old_logprobs for row in rows], logprobs),
            logprobs.new_tensor([[row.advantage] for row in rows]) if advantages is None else advantages,
            eps_low=objective.eps_low,
            eps_high=objective.eps_high,
            dual_clip=objective.dual_clip,
            sampler_logprobs=padded([row.sampler_logprobs or () for row in rows], logprobs)
            if objective.tis_cap
            else None,
            tis_cap=objective.tis_cap,
        )
        if reference_logprobs is not None:
            kl = kl_k3(logprobs, reference_logprobs)
            per_token = per_token + objective.beta * kl
            self.stats["kl"] += self.token_mean(kl, mask).item()
        if entropy is not None:
            per_token = per_token - objective.entropy_coef * entropy
        self.stats["clip_fraction"] += self.token_mean(clipped.float(), mask).item()
        return self.aggregate(per_token, mask)

    def backward(self, loss: torch.Tensor, rows: Sequence[Experience], logprobs: torch.Tensor) -> None:
        loss.backward()
        self.stats["loss"] += loss.item()
        gap = (logprobs - padded([row.old_logprobs for row in rows], logprobs)).abs().max().item()
        self.stats["logprob_gap"] = max(self.stats["logprob_gap"], gap)


def accumulate_gradient(
    policy: Policy, reference: Weights, step: Sequence[Experience], objective: Objective, micro_batch_tokens: int
) -> Stats | None:
    """Add this rank's part of the step's gradient to the policy's. None means that no row can give one."""
    if not (active := list(filter(objective.has_gradient_from, step))):
        return None
    terms = PolicyTerms(objective, step)

    def add_piece(piece: list[int], exchanges: list[Exchange]) -> None:
        rows = [active[index] for index in piece]
        reference_logprobs = terms.reference_logprobs(policy, reference, rows)
        scores = policy.score(exchanges, objective.temperature, entropy=bool(objective.entropy_coef))
        terms.backward(terms.loss(rows, scores, reference_logprobs), rows, scores.logprobs)

    each_own_piece(policy, [row.exchange for row in active], micro_batch_tokens, add_piece)
    return dict(terms.stats)
