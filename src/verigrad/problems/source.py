"""Draw tasks for a split.

A question's split depends on its content alone, so no seed, level or run can put a hold-out question
into training.
"""

import itertools
import re
from collections.abc import Collection, Iterator, Sequence
from random import Random
from typing import Literal

from verigrad.errors import InputError
from verigrad.hashing import derive_seed, digest
from verigrad.problems.family import Family, Task

Split = Literal["train", "validation", "holdout"]

# A split holds at least an eighth of a level, so this many misses in a row means that it has run dry.
_PATIENCE = 2000


class OutOfTasksError(InputError):
    def __init__(self, cause: str) -> None:
        super().__init__(f"{cause} Ask for fewer tasks, or add levels.")
        self.cause = cause


def task_id(question: str) -> str:
    """The same for questions that differ only in the order of their sentences."""
    return digest(sorted(re.split(r"(?<=[.?]) ", question)))


def split_of(identity: str) -> Split:
    share = int(identity, 16) % 8
    return "holdout" if share == 0 else "validation" if share == 1 else "train"


class TaskSource:
    """Takes the families in turn and, within each, the levels in turn."""

    def __init__(self, families: Sequence[Family], levels: Sequence[int]) -> None:
        self._strata = [(family, level) for level in levels for family in families]

    def stream(self, split: Split, seed: int, *, start: int = 0, exclude: Collection[str] = ()) -> Iterator[Task]:
        """Distinct tasks without end, from position `start`, leaving out the ids in `exclude`."""
        seen = set(exclude)
        for index in itertools.count(start):
            family, level = self._strata[index % len(self._strata)]
            task = _draw(family, level, split, Random(derive_seed(seed, split, family.name, level, index)), seen)
            if task is None:
                found = (index - start) // len(self._strata)
                raise OutOfTasksError(
                    f"Level {level} of {family.name} ran out of distinct {split} tasks after {found:,}."
                )
            seen.add(task["id"])
            yield task

    def take(self, split: Split, seed: int, count: int, *, start: int = 0, exclude: Collection[str] = ()) -> list[Task]:
        return list(itertools.islice(self.stream(split, seed, start=start, exclude=exclude), count))


def _draw(family: Family, level: int, split: Split, rng: Random, seen: Collection[str]) -> Task | None:
    for _ in range(_PATIENCE):
        question, answer = family.generate(rng, level)
        identity = task_id(question)
        if split_of(identity) == split and identity not in seen:
            return Task(id=identity, question=question, answer=answer, category=family.name, difficulty=level)
    return None
