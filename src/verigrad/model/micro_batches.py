"""Cut work on many answers into micro-batches that fit in memory, and share them among ranks."""

import itertools
from collections.abc import Callable, Iterator, Sequence

import torch

from verigrad.model.fast.prefix_tree import shared_length
from verigrad.model.policy import Policy
from verigrad.types import Exchange
from verigrad.util import ranks
from verigrad.util.memory import TokenBudget

# A row is an exchange, or several that must stay in one micro-batch, as the sides of a pair must.
Rows = Sequence[Exchange | Sequence[Exchange]]

# On a CPU, micro-batches several times this size train only about a sixth faster, and their activations grow in step.
_ENOUGH_FOR_A_CPU = 192
# Past that, a prompt still joins a micro-batch that has computed this share of its tokens.
_WORTH_SHARING = 0.1


def micro_batches_for(policy: Policy, rows: Rows, budget: int) -> list[list[int]]:
    """The row numbers of each micro-batch, cut to suit the policy's path and device."""
    enough = _ENOUGH_FOR_A_CPU if policy.model.device.type == "cpu" else None
    return micro_batches(rows, budget, shared_prefixes=policy.fast, enough=enough)


def own_micro_batches(policy: Policy, rows: Rows, budget: int) -> list[list[int]]:
    """The micro-batches of this rank. A prompt's rows go to one rank, whatever the budget."""
    groups: dict[tuple[int, ...], list[int]] = {}
    for number, row in enumerate(rows):
        groups.setdefault(tuple(_sides(row)[0].prompt_ids), []).append(number)
    costs = [
        len(prompt) + sum(len(side.completion_ids) for number in group for side in _sides(rows[number]))
        for prompt, group in groups.items()
    ]
    members = list(groups.values())
    own = sorted(number for group in ranks.share(costs) for number in members[group])
    parts = micro_batches_for(policy, [rows[number] for number in own], budget)
    return [[own[index] for index in part] for part in parts]


def by_shared_prompt(rows: Rows, parts: list[list[int]]) -> Iterator[tuple[Sequence[int], list[list[int]]]]:
    """Runs of micro-batches that all answer one prompt, with that prompt. For any other it is empty."""

    def only_prompt(part: list[int]) -> tuple[int, ...]:
        prompts = {tuple(side.prompt_ids) for number in part for side in _sides(rows[number])}
        return prompts.pop() if len(prompts) == 1 else ()

    for prompt, members in itertools.groupby(parts, only_prompt):
        run = list(members)
        yield prompt if len(run) > 1 else (), run


def _sides(row: Exchange | Sequence[Exchange]) -> Sequence[Exchange]:
    return [row] if isinstance(row, Exchange) else row


def micro_batches(rows: Rows, budget: int, *, shared_prefixes: bool, enough: int | None = None) -> list[list[int]]:
    """Row numbers, in micro-batches of at most `budget` computed tokens, or of one row if that is longer.

    A prompt's rows are split only if they exceed the budget by themselves.
    Where prefixes are shared, a long prompt's answers still have half of the budget, since each one attends to
    the prompt again. One grows past `enough` only to save work.
    """
    sides = list(map(_sides, rows))
    prompts = [tuple(row[0].prompt_ids) for row in sides]
    sequences = [[(*prompt, *completion[:-1]) for prompt, completion, _ in row] for row in sides]

    def cost(part: Sequence[int]) -> int:
        ordered = sorted(sequence for row in part for sequence in sequences[row])
        if not shared_prefixes:
            return len(ordered) * max(map(len, ordered))
        # In sorted order, a sequence shares most with the one before it.
        return sum(map(len, ordered)) - sum(itertools.starmap(shared_length, itertools.pairwise(ordered)))

    def takes(part: list[int], unit: list[int], limit: int) -> bool:
        if (together := cost(part + unit)) > limit:
            return False
        is_small = enough is None or together <= enough
        return is_small or together - cost(part) <= (1 - _WORTH_SHARING) * cost(unit)

    order = sorted(range(len(rows)), key=lambda row: (prompts[row], sequences[row]))
    parts: list[list[int]] = []
    for prompt, members in itertools.groupby(order, key=prompts.__getitem__):
        group = list(members)
        limit = max(budget, len(prompt) + budget // 2) if shared_prefixes else budget
        for unit in [group] if cost(group) <= limit else [[row] for row in group]:
            if parts and takes(parts[-1], unit, limit):
                parts[-1] += unit
            else:
                parts.append(unit)
    return parts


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
    return [by_row[index][: len(row.own_ids)] for index, row in enumerate(rows)]


def logprobs_of(policy: Policy, rows: Sequence[Exchange], temperature: float, budget: TokenBudget) -> list[list[float]]:
    return for_each_token(policy, rows, budget, lambda part: policy.score(part, temperature).logprobs)


def ask_for_logprobs(
    policy: Policy, rows: Sequence[Exchange], temperature: float, budget: TokenBudget
) -> list[list[float]]:
    """The same, outside the train stage, where the other ranks have yet to be called and given the weights."""
    ranks.announce("score", rows, temperature)
    ranks.copy_leaders(policy.parameters.values())
    return logprobs_of(policy, rows, temperature, budget)
