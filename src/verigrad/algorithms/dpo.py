"""DPO: pairs of a better and a worse answer, and the gradient of one optimiser step."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch

from verigrad.algorithms.micro_batches import own_micro_batches
from verigrad.algorithms.steps import Stats, mask_of
from verigrad.model.logprobs import Exchange
from verigrad.model.policy import Policy
from verigrad.types import Weights


class Pair(NamedTuple):
    chosen: Exchange
    rejected: Exchange


def match_by_reward(rewards: Sequence[float | None]) -> list[tuple[int, int]]:
    """The best of a group with its worst, the second best with the second worst, and so on while they differ."""
    scored = {row: reward for row, reward in enumerate(rewards) if reward is not None}
    ranked = sorted(scored, key=lambda row: -scored[row])
    return [
        (better, worse) for better, worse in zip(ranked, ranked[::-1], strict=True) if scored[better] > scored[worse]
    ]


def log_ratio(logprobs: torch.Tensor, reference_logprobs: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """[B]: of each whole completion, with no allowance for its length."""
    return torch.where(mask, logprobs - reference_logprobs, 0).sum(-1)


def dpo_loss(chosen: torch.Tensor, rejected: torch.Tensor, beta: float) -> tuple[torch.Tensor, torch.Tensor]:
    """Each pair's loss and margin, from the log-ratios of its sides."""
    margins = beta * (chosen - rejected)
    return -torch.nn.functional.logsigmoid(margins), margins


def accumulate_dpo_gradient(
    policy: Policy, reference: Weights, pairs: Sequence[Pair], beta: float, temperature: float, micro_batch_tokens: int
) -> Stats | None:
    if not pairs:
        return None
    stats: Stats = defaultdict(float)

    # A function, so that one piece's graph is gone before the next begins.
    def add_piece(exchanges: list[Exchange]) -> None:
        with torch.no_grad(), policy.using(reference):
            reference_logprobs = policy.score(exchanges, temperature).logprobs
        logprobs = policy.score(exchanges, temperature).logprobs
        chosen, rejected = log_ratio(logprobs, reference_logprobs, mask_of(exchanges, logprobs.device)).view(-1, 2).T
        losses, margins = dpo_loss(chosen, rejected, beta)
        (losses.sum() / len(pairs)).backward()
        figures = {"loss": losses, "margin": margins, "pair_accuracy": margins > 0, "chosen_log_ratio": chosen}
        for name, values in figures.items():
            stats[name] += values.sum().item() / len(pairs)

    for piece in own_micro_batches(policy, pairs, micro_batch_tokens):
        add_piece([side for index in piece for side in pairs[index]])
    return dict(stats)
