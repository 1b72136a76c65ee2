"""Cut an optimiser step into pieces that fit in memory."""

import itertools
from collections.abc import Sequence

from verigrad.policy.prefix_tree import shared_length
from verigrad.policy.scoring import Exchange


def micro_batches(rows: Sequence[Exchange], budget: int, *, shared_prefixes: bool) -> list[list[int]]:
    """Row numbers, in pieces of at most `budget` computed tokens, or of one row if that is longer.

    A prompt's rows are split only if they exceed the budget by themselves.
    """
    sequences = [(*prompt, *completion[:-1]) for prompt, completion in rows]

    def cost(piece: Sequence[int]) -> int:
        if not shared_prefixes:
            return len(piece) * max(len(sequences[row]) for row in piece)
        # In sorted order, a sequence shares most with the one before it.
        ordered = sorted(sequences[row] for row in piece)
        return sum(map(len, ordered)) - sum(itertools.starmap(shared_length, itertools.pairwise(ordered)))

    order = sorted(range(len(rows)), key=lambda row: (tuple(rows[row].prompt_ids), sequences[row]))
    pieces: list[list[int]] = []
    for _, members in itertools.groupby(order, key=lambda row: tuple(rows[row].prompt_ids)):
        group = list(members)
        for unit in [group] if cost(group) <= budget else [[row] for row in group]:
            if pieces and cost(pieces[-1] + unit) <= budget:
                pieces[-1] += unit
            else:
                pieces.append(unit)
    return pieces
