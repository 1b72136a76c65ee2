"""Successive halving: which of a search's arms go on at each stop, and which one wins."""

import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from verigrad.store.run_folder import RunFolder

# The validation score of each of these arms after so many samples, or None for one that has diverged.
Scorer = Callable[[Sequence[str], int], Mapping[str, float | None]]


class Standings(NamedTuple):
    # The winner comes first, and those that went further come before those that were dropped. None has diverged.
    ranked: list[str]
    # By arm, and then by each stop that it was run to.
    scores: dict[str, dict[int, float | None]]


def score_file(folder: RunFolder, stop: int) -> Path:
    """Where a run's score at a stop lies: apart from its rounds, which stay as if it had never paused."""
    return folder.work / "search" / f"{stop}.json"


def stops_of(budget: int, draws: Sequence[int], halvings: int) -> list[int]:
    """After how many samples the arms are scored, such as a quarter, half and all of the budget.

    `draws` has each arm's samples a round. A stop is a multiple of them all, so that no arm has had more than another.
    """
    unit = math.lcm(*draws)
    # Two arms or more reach the end.
    count = min(halvings, math.ceil(math.log2(len(draws))) - 1)
    early = {unit * math.ceil(budget / 2**power / unit) for power in range(1, count + 1)}
    return [*sorted(stop for stop in early if stop < budget), budget]


def halve(arms: Sequence[str], stops: Sequence[int], score: Scorer) -> Standings:
    """Keep the better half at each stop. A tie goes to the arm that was ahead before, and at first to the earlier."""
    ranked = list(arms)
    scores: dict[str, dict[int, float | None]] = {arm: {} for arm in arms}
    for number, stop in enumerate(stops):
        places = math.ceil(len(arms) / 2**number)
        # The best of the dropped arms takes the place of one that diverges.
        while waiting := [arm for arm in ranked[:places] if stop not in scores[arm]]:
            for arm, found in score(waiting, stop).items():
                scores[arm][stop] = found
                if found is None:
                    ranked.remove(arm)
        reached = {arm: scores[arm][stop] or 0.0 for arm in ranked[:places]}
        ranked[:places] = sorted(reached, key=reached.__getitem__, reverse=True)
    return Standings(ranked, scores)
