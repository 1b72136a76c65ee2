"""The curriculum: draw more tasks from the sources and levels whose recent groups had most to teach."""

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import TypeVar

from verigrad.config.text_settings import Curriculum
from verigrad.problems.task_source import Lesson, Steer
from verigrad.types import Row
from verigrad.util.rows import group_by

# A new group's least weight in the running means, which therefore follow about the last eight.
_LEAST_WEIGHT = 1 / 8
_ENOUGH_SIGNAL = 1 / 4
# Their multiples fall evenly between 0 and 1, so even one round's tasks come close to their shares. With one stride
# for both, a task's source would decide its level.
_SOURCE_STRIDE, _LEVEL_STRIDE = (1 + math.sqrt(5)) / 2, math.sqrt(2)
_Key = TypeVar("_Key")


@dataclass
class Record:
    """Running means over some groups. They start from one made-up group that is half right."""

    pass_rate: float = 0.5
    # The share of groups whose rewards differ. The others teach nothing.
    signal: float = 1.0
    groups: int = 1

    @property
    def promise(self) -> float:
        """What is left to learn, marked down only if signal is rare: a lesson that is stuck needs tasks to get free."""
        return (1 - self.pass_rate) * min(1, self.signal / _ENOUGH_SIGNAL)

    def add(self, verdicts: Sequence[Row], *, needs_contrast: bool) -> None:
        rate = fmean(row["correct"] for row in verdicts)
        has_signal = not needs_contrast or len({row["reward"] for row in verdicts}) > 1
        self.groups += 1
        weight = max(1 / self.groups, _LEAST_WEIGHT)
        self.pass_rate += weight * (rate - self.pass_rate)
        self.signal += weight * (has_signal - self.signal)


class PassRates:
    """How each lesson has gone in training. It follows from the stored rounds, so there is nothing to checkpoint."""

    def __init__(
        self, settings: Curriculum, weights: Mapping[str, float], levels: Sequence[int], *, needs_contrast: bool = True
    ) -> None:
        """`weights` are those of the sources that generate their tasks. Files keep their turns.

        An algorithm that `needs_contrast` learns nothing from a group whose rewards are equal.
        """
        self._settings, self._generated, self._needs_contrast = settings, weights.keys(), needs_contrast
        self._weights = {Lesson(source, level): weight for source, weight in weights.items() for level in levels}
        self._of_lesson: dict[Lesson, Record] = defaultdict(Record)
        self._of_source: dict[str, Record] = defaultdict(Record)

    def observe(self, tasks: Iterable[Row], verdicts: Iterable[Row]) -> None:
        """Take in one round."""
        scored = group_by((row for row in verdicts if row["reward"] is not None), "group")
        for task in tasks:
            if group := scored.get(task["group"]):
                lesson = Lesson(task["source"], task["difficulty"])
                for record in (self._of_lesson[lesson], self._of_source[lesson.source]):
                    record.add(group, needs_contrast=self._needs_contrast)

    def shares(self) -> dict[Lesson, float]:
        """Each lesson's share of the generated tasks."""
        earned = {}
        for lesson, weight in self._weights.items():
            # A source that takes no level has a record only as a whole.
            record = self._of_lesson.get(lesson) or self._of_source[lesson.source]
            earned[lesson] = weight * record.promise * (record.pass_rate < self._settings.mastery)
        usual, even = _normalised(self._weights), self._settings.easier_share
        if not any(earned.values()):
            return usual
        return {lesson: even * usual[lesson] + (1 - even) * share for lesson, share in _normalised(earned).items()}

    def steering(self, run: int) -> Steer:
        """`run` tasks in a row have one source, so that a minibatch of that size reads one set of solved examples."""
        shares = self.shares()
        of_source = {name: {key: shares[key] for key in shares if key.source == name} for name in self._generated}
        totals = {name: sum(own.values()) for name, own in of_source.items()}

        def steer(position: int, usual: Lesson) -> Lesson:
            if usual.source not in self._generated:
                return usual
            source = _choose(totals, position // run * _SOURCE_STRIDE)
            return _choose(of_source[source], position * _LEVEL_STRIDE)

        return steer


def _choose(weights: Mapping[_Key, float], turns: float) -> _Key:
    """Where a wheel stops after so many turns, if each key has its share of the rim."""
    *starts, total = itertools.accumulate(weights.values(), initial=0.0)
    return list(weights)[bisect.bisect_right(starts, turns % 1 * total) - 1]


def _normalised(weights: Mapping[Lesson, float]) -> dict[Lesson, float]:
    total = sum(weights.values())
    return {lesson: weight / total for lesson, weight in weights.items()}
