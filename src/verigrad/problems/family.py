"""What a task family provides, and how its tasks are drawn for a split."""

import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from random import Random
from typing import NamedTuple

from verigrad.problems.task_source import OutOfTasksError, Slot, split_of
from verigrad.problems.verifiers.verdict import Verifier
from verigrad.types import Split, Task
from verigrad.util.hashing import derive_seed, digest

LEVELS = (1, 2, 3, 4, 5)
# A split holds at least an eighth of a level, so this many misses in a row means that it has run dry.
_PATIENCE = 2000


class Problem(NamedTuple):
    question: str
    # One completion that passes. Verifiers never read it: they work from the question.
    answer: str
    # The sentences that lead up to it, in a family that reasons.
    steps: tuple[str, ...] = ()


@dataclass(frozen=True)
class Family:
    name: str
    generate: Callable[[Random, int], Problem]
    verify: Verifier

    def tasks(self, split: Split, seed: int, slots: Iterator[Slot], exclude: Collection[str]) -> Iterator[Task]:
        return generated_tasks(self.name, self._make_task, split, seed, slots, exclude)

    def _make_task(self, rng: Random, level: int) -> tuple[str, Task]:
        question, answer, _ = self.generate(rng, level)
        identity = task_id(question)
        return identity, {
            "id": identity,
            "question": question,
            "answer": answer,
            "category": self.name,
            "difficulty": level,
        }


def task_id(question: str) -> str:
    """The same for questions that differ only in the order of their sentences."""
    return digest(sorted(re.split(r"(?<=[.?]) ", question)))


def generated_tasks(
    name: str,
    make: Callable[[Random, int], tuple[str, Task]],
    split: Split,
    seed: int,
    slots: Iterator[Slot],
    exclude: Collection[str],
) -> Iterator[Task]:
    """Distinct tasks without end. `make` gives a task, after the hash that decides its split."""
    seen = set(exclude)
    for found, slot in enumerate(slots):
        rng = Random(derive_seed(seed, split, name, slot.level, slot.position))
        made = (make(rng, slot.level) for _ in range(_PATIENCE))
        task = next((task for key, task in made if split_of(key) == split and task["id"] not in seen), None)
        if task is None:
            raise OutOfTasksError(f"Level {slot.level} of {name} ran out of distinct {split} tasks after {found:,}.")
        seen.add(task["id"])
        yield task
