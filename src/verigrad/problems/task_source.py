"""Draw tasks for a split, from sources mixed by weight.

A question's split depends on its content alone, so no seed, level or run can put a hold-out question
into training.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from statistics import fmean
from typing import Any, NamedTuple, Protocol

from verigrad.types import Split, Task
from verigrad.util.errors import InputError

# The level of a source's task, by the source's name and how many turns it has had.
LevelSchedule = Callable[[str, int], int]

# No run has this seed, so every run shows the same solved examples.
EXAMPLES_SEED = -1
_LONGEST_CYCLE = 10_000


class OutOfTasksError(InputError):
    """A source cannot make as many distinct tasks as are asked for."""


class Slot(NamedTuple):
    # Among the tasks of all sources, and among this source's.
    position: int
    turn: int
    level: int


class Source(Protocol):
    @property
    def name(self) -> str: ...

    def tasks(self, split: Split, seed: int, slots: Iterator[Slot], exclude: Collection[str]) -> Iterator[Task]:
        """A task for each slot, leaving out the ids in `exclude`. It may end early, except in training."""


def split_of(key: str) -> Split:
    share = int(key, 16) % 8
    return "holdout" if share == 0 else "validation" if share == 1 else "train"


class TaskSource:
    """Takes the sources in turn, each as often as its weight says, and within each the levels in turn."""

    def __init__(self, sources: Sequence[Source], levels: Sequence[int], weights: Sequence[float] = ()) -> None:
        self.sources, self.levels = sources, levels
        self._cycle = _cycle(weights or [1] * len(sources))

    def stream(
        self,
        split: Split,
        seed: int,
        *,
        start: int = 0,
        exclude: Collection[str] = (),
        level: LevelSchedule | None = None,
    ) -> Iterator[Task]:
        """Draw tasks from position `start`, until every source has run out."""
        level = level or (lambda name, turn: self.levels[turn % len(self.levels)])
        left = {
            number: source.tasks(split, seed, self._slots(number, start, level), exclude)
            for number, source in enumerate(self.sources)
        }
        for position in itertools.count(start):
            number = self._cycle[position % len(self._cycle)]
            if number not in left:
                continue
            if task := next(left[number], None):
                yield {**task, "source": self.sources[number].name}
            elif left.pop(number) and not left:
                return

    def take(self, split: Split, seed: int, count: int, **options: Any) -> list[Task]:
        return list(itertools.islice(self.stream(split, seed, **options), count))

    def _slots(self, number: int, start: int, level: LevelSchedule) -> Iterator[Slot]:
        own = [place for place, owner in enumerate(self._cycle) if owner == number]
        laps, rest = divmod(start, len(self._cycle))
        for turn in itertools.count(laps * len(own) + sum(place < rest for place in own)):
            lap, rank = divmod(turn, len(own))
            yield Slot(lap * len(self._cycle) + own[rank], turn, level(self.sources[number].name, turn))


def _cycle(weights: Sequence[float]) -> list[int]:
    """Whose turn each position is, with every source's turns spread evenly."""
    shares = [Fraction(weight / min(weights)).limit_denominator(100) for weight in weights]
    scale = min(math.lcm(*(share.denominator for share in shares)), _LONGEST_CYCLE / sum(shares))
    counts = [max(1, round(share * scale)) for share in shares]
    turns = ((Fraction(2 * turn + 1, count), number) for number, count in enumerate(counts) for turn in range(count))
    return [number for _, number in sorted(turns)]


class CurriculumState:
    """Raises each source's level as validation finds it mastered. A resumed run gets the same from its answers."""

    def __init__(self, levels: Sequence[int], mastery: float, easier_share: float) -> None:
        self._levels = sorted(levels)
        self._mastery = mastery
        self._easier_share = easier_share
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
                self._rung[source] = rung + 1
                risen[source] = self._levels[rung + 1]
        return risen

    def level(self, source: str, turn: int) -> int:
        """The source's own level, but for a steady share of turns that go round the easier ones."""
        rung = self._rung[source]
        easier_turns = math.floor(turn * self._easier_share)
        if rung and math.floor((turn + 1) * self._easier_share) > easier_turns:
            return self._levels[easier_turns % rung]
        return self._levels[rung]
