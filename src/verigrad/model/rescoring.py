"""The trainer's own log-probabilities of completions, without a gradient."""

from collections.abc import Callable, Sequence

import torch

from verigrad.model.micro_batches import own_micro_batches
from verigrad.model.policy import Policy
from verigrad.types import Exchange
from verigrad.util import ranks
from verigrad.util.memory import TokenBudget


@torch.no_grad()
def for_each_token(
    policy: Policy, rows: Sequence[Exchange], budget: TokenBudget, compute: Callable[[list[Exchange]], torch.Tensor]
) -> list[list[float]]:
    """`compute` gives [B, T] for a micro-batch. Every rank calls this, does its share, and gets all of the rows."""

    def own_share(tokens: int) -> list[tuple[int, list[float]]]:
        found: list[tuple[int, list[float]]] = []
        for numbers in own_micro_batches(policy, rows, tokens):
            found += zip(numbers, compute([rows[number] for number in numbers]).tolist(), strict=True)
        return found

    mine = budget.spend(own_share)
    policy.wait_for_other_ranks()
    by_row = {index: values for share in ranks.gather(mine) for index, values in share}
    return [by_row[index][: len(row.completion_ids)] for index, row in enumerate(rows)]


def logprobs_of(policy: Policy, rows: Sequence[Exchange], temperature: float, budget: TokenBudget) -> list[list[float]]:
    return for_each_token(policy, rows, budget, lambda part: policy.score(part, temperature).logprobs)


def ask_for_logprobs(
    policy: Policy, rows: Sequence[Exchange], temperature: float, budget: TokenBudget
) -> list[list[float]]:
    """The same, outside the train stage, where the other ranks have yet to be called and given the weights."""
    ranks.announce("score", rows, temperature)
    ranks.copy_leaders(policy.parameters.values())
    return logprobs_of(policy, rows, temperature, budget)
