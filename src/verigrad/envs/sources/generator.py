"""A user's function as a source of tasks."""

import inspect
from collections.abc import Collection, Iterator, Mapping, Sequence
from random import Random
from typing import Any

from verigrad.config.tasks import SourceEntry
from verigrad.envs.sources.row_reader import RowReader, content_key, for_table, whole_prompt
from verigrad.problems import FAMILIES
from verigrad.problems.family import generated_tasks
from verigrad.problems.step_by_step import step_by_step
from verigrad.problems.task_source import Slot, Source
from verigrad.problems.verifiers.cells import RowError
from verigrad.types import Split, Task
from verigrad.util.errors import InputError
from verigrad.util.user_code import describe_failure, load_function

_SURVEYED = 40


def generated_source(entry: SourceEntry, *, steps: bool, shown: Sequence[str] = ()) -> Source:
    """A built-in family, or a user's function."""
    if entry.name not in FAMILIES:
        return Generator(entry.name, entry.columns, shown)
    # Partial credit changes rewards, and no task.
    return step_by_step(FAMILIES[entry.name], partial_credit=1) if steps else FAMILIES[entry.name]


class Generator:
    """Draws tasks from a user's function of `rng` and perhaps `level`, which returns a row or a question and answer."""

    def __init__(self, name: str, mapping: Mapping[str, str], shown: Sequence[str] = ()) -> None:
        self.name = name
        self._function = load_function(name)
        self._reader = RowReader(mapping, name.rpartition(":")[2], shown=shown)
        self._has_levels = "level" in inspect.signature(self._function).parameters
        # Several rows show how the answers count the options, if there are any.
        self._reader.survey(self._row(Random(seed), 1) for seed in range(_SURVEYED))
        if len({str(self._make(Random(0), 1)) for _ in range(10)}) > 1:
            raise InputError(f"{name}: gives different tasks for one seed. Take every random choice from `rng`.")

    def tasks(self, split: Split, seed: int, slots: Iterator[Slot], exclude: Collection[str]) -> Iterator[Task]:
        return generated_tasks(self.name.rpartition(":")[2], self._make, split, seed, slots, exclude)

    def _row(self, rng: Random, level: int) -> Mapping[str, Any]:
        try:
            made = self._function(rng, level=level) if self._has_levels else self._function(rng)
        except (Exception, SystemExit) as error:
            raise InputError(describe_failure(self.name, error)) from error
        if isinstance(made, tuple | list) and len(made) == 2:
            made = {"question": made[0], "answer": made[1]}
        if not (isinstance(made, Mapping) and all(isinstance(column, str) for column in made)):
            cause = f"it should return a dictionary, or a question and its answer, not {made!r:.60}."
            raise InputError(f"{self.name}: {cause}")
        return made

    def _make(self, rng: Random, level: int) -> tuple[str, Task]:
        try:
            task = self._reader.read(self._row(rng, level))
            key = content_key(whole_prompt(task["question"], task["messages"])).hex()
        except RowError as error:
            raise InputError(f"{self.name}: {error}") from error
        return key, for_table(task | {"id": key, "difficulty": level if self._has_levels else task["difficulty"]})
