"""The gradient of one optimiser step of GRPO or DAPO."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch.nn.utils.rnn import pad_sequence

from verigrad.algorithms.aggregation import Aggregation, Mode
from verigrad.algorithms.losses import kl_k3, policy_loss
from verigrad.algorithms.micro_batches import micro_batches
from verigrad.policy.policy import Policy
from verigrad.policy.scoring import Exchange, completion_mask


@dataclass(frozen=True)
class Objective:
    temperature: float
    max_length: int
    aggregation: Mode
    eps_low: float
    eps_high: float
    dual_clip: float | None = None
    beta: float = 0.0
    entropy_coef: float = 0.0


class Experience(NamedTuple):
    exchange: Exchange
    old_logprobs: Sequence[float]
    advantage: float
    # False masks the whole completion.
    in_loss: bool


@dataclass
class StepStats:
    loss: float = 0.0
    # These two are means over the unmasked tokens.
    kl: float = 0.0
    clip_fraction: float = 0.0
    # The largest distance of a log-probability from the old one.
    logprob_gap: float = 0.0


def accumulate_gradient(
    policy: Policy, step: Sequence[Experience], objective: Objective, micro_batch_tokens: int
) -> StepStats | None:
    """Add the step's gradient to the adapter's. None means that no row can give one."""
    # A row with no advantage counts in the denominator, but needs computing only for the other terms.
    regularised = bool(objective.beta or objective.entropy_coef)
    active = [row for row in step if row.in_loss and (row.advantage or regularised)]
    if not active:
        return None
    step_mask = completion_mask([len(row.exchange.completion_ids) if row.in_loss else 0 for row in step])
    aggregate = Aggregation.for_step(objective.aggregation, step_mask, objective.max_length)
    token_mean = Aggregation.for_step("token_mean", step_mask)

    stats = StepStats()
    for piece in micro_batches([row.exchange for row in active], micro_batch_tokens, shared_prefixes=policy.fast):
        rows = [active[index] for index in piece]
        exchanges = [row.exchange for row in rows]
        reference_logprobs = None
        if objective.beta:
            with torch.no_grad(), policy.using(policy.initial_weights):
                reference_logprobs = policy.score(exchanges, objective.temperature).logprobs
        logprobs, entropy = policy.score(exchanges, objective.temperature, entropy=bool(objective.entropy_coef))
        mask = completion_mask([len(exchange.completion_ids) for exchange in exchanges]).to(logprobs.device)
        old_logprobs = pad_sequence([logprobs.new_tensor(row.old_logprobs) for row in rows], batch_first=True)
        advantages = logprobs.new_tensor([[row.advantage] for row in rows])

        per_token, clipped = policy_loss(
            logprobs,
            old_logprobs,
            advantages,
            eps_low=objective.eps_low,
            eps_high=objective.eps_high,
            dual_clip=objective.dual_clip,
        )
        if reference_logprobs is not None:
            kl = kl_k3(logprobs, reference_logprobs)
            per_token = per_token + objective.beta * kl
            stats.kl += token_mean(kl, mask).item()
        if entropy is not None:
            per_token = per_token - objective.entropy_coef * entropy
        loss = aggregate(per_token, mask)
        loss.backward()

        stats.loss += loss.item()
        stats.clip_fraction += token_mean(clipped.float(), mask).item()
        stats.logprob_gap = max(stats.logprob_gap, (logprobs - old_logprobs).abs().max().item())
    return stats
