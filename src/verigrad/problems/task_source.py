"""Draw tasks for a split, from sources mixed by weight.

A question's split depends on its content alone, so no seed, level or run can put a hold-out question
into training.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from fractions import Fraction
from typing import Any, NamedTuple, Protocol

from verigrad.types import Split, Task
from verigrad.util.errors import InputError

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


class Lesson(NamedTuple):
    """One level of one source."""

    source: str
    level: int


# What to draw at a position, given what the weights alone would draw there.
Steer = Callable[[int, Lesson], Lesson]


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
        self, split: Split, seed: int, *, start: int = 0, exclude: Collection[str] = (), steer: Steer | None = None
    ) -> Iterator[Task]:
        """Draw tasks from position `start`, until every source has run out."""

        def slots_of(name: str) -> Iterator[Slot]:
            return (slot for owner, slot in self._slots(start, steer) if owner == name)

        left = {source.name: source.tasks(split, seed, slots_of(source.name), exclude) for source in self.sources}
        for name, _ in self._slots(start, steer):
            if name not in left:
                continue
            if task := next(left[name], None):
                yield {**task, "source": name}
            elif left.pop(name) and not left:
                return

    def take(self, split: Split, seed: int, count: int, **options: Any) -> list[Task]:
        return list(itertools.islice(self.stream(split, seed, **options), count))

    def _slots(self, start: int, steer: Steer | None) -> Iterator[tuple[str, Slot]]:
        """Every position from `start`, with the name of the source that fills it."""
        laps, rest = divmod(start, len(self._cycle))
        turns = Counter(self._cycle[:rest]) + Counter({each: laps * n for each, n in Counter(self._cycle).items()})
        for position in itertools.count(start):
            number = self._cycle[position % len(self._cycle)]
            usual = Lesson(self.sources[number].name, self.levels[turns[number] % len(self.levels)])
            name, level = steer(position, usual) if steer else usual
            yield name, Slot(position, turns[number], level)
            turns[number] += 1


def _cycle(weights: Sequence[float]) -> list[int]:
    """Whose turn each position is, with every source's turns spread evenly."""
    shares = [Fraction(weight / min(weights)).limit_denominator(100) for weight in weights]
    scale = min(math.lcm(*(share.denominator for share in shares)), _LONGEST_CYCLE / sum(shares))
    counts = [max(1, round(share * scale)) for share in shares]
    turns = ((Fraction(2 * turn + 1, count), number) for number, count in enumerate(counts) for turn in range(count))
    return [number for _, number in sorted(turns)]
