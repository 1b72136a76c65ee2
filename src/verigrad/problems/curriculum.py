"""Raise each source's level as validation finds it mastered."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any


class Ladder:
    """Depends on the validation answers alone, so a resumed run climbs it the same way."""

    def __init__(self, levels: Sequence[int], mastery: float, easier_share: float) -> None:
        self._levels, self._mastery, self._easier_share = sorted(levels), mastery, easier_share
        self._rung: dict[str, int] = defaultdict(int)

    def observe(self, answers: Iterable[Mapping[str, Any]]) -> dict[str, int]:
        """Takes one validation, and gives the sources that rose, with their new levels."""
        marks = defaultdict(list)
        for row in answers:
            marks[row["source"], row["difficulty"]].append(row["correct"])
        risen = {}
        for source in dict.fromkeys(source for source, _ in marks):
            for rung in range(self._rung[source], len(self._levels) - 1):
                if fmean(marks.get((source, self._levels[rung]), [0])) < self._mastery:
                    break
                self._rung[source], risen[source] = rung + 1, self._levels[rung + 1]
        return risen

    def level(self, source: str, turn: int) -> int:
        """The source's own level, but for a steady share of turns that go round the easier ones."""
        rung, easier_turns = self._rung[source], math.floor(turn * self._easier_share)
        if rung and math.floor((turn + 1) * self._easier_share) > easier_turns:
            return self._levels[easier_turns % rung]
        return self._levels[rung]
