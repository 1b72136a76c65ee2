"""A pipeline's sources, as one."""

import functools
import logging
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from verigrad.config.schema import Pipeline
from verigrad.config.sources import SourceEntry
from verigrad.errors import InputError
from verigrad.problems.source import Slot, Source, Split, Task, TaskSource
from verigrad.sources.columns import how_to_map
from verigrad.sources.generator import generated_source
from verigrad.sources.locate import DataFile, locate, pin_files
from verigrad.sources.task_file import TaskFile, leave_out_repeats
from verigrad.sources.task_rows import TaskRows
from verigrad.sources.understanding import content_key

logger = logging.getLogger(__name__)

_NEED_AN_ANSWER = ("auto", "exact", "choice", "math")


def task_source(config: Pipeline) -> TaskSource:
    entries = config.tasks.entries
    files = task_files(entries)
    sources: list[Source] = []
    for entry in entries:
        if entry.label in files:
            verifiers = entry.verifiers or config.reward.verifiers
            _refuse_unfit(files[entry.label], [verifier.name for verifier in verifiers])
            sources.append(files[entry.label])
        else:
            source = generated_source(entry, steps=config.tasks.steps)
            sources.append(_WithoutRowsOf(list(files.values()), source) if files else source)
    return TaskSource(sources, config.tasks.levels, [entry.weight for entry in entries])


class _WithoutRowsOf:
    """A generated question that a file has too could be in another split there."""

    def __init__(self, files: Sequence[TaskFile], source: Source) -> None:
        self.name, self._source = source.name, source
        self._taken = {key for file in files for key in file.question_keys.tolist()}

    def tasks(self, split: Split, seed: int, slots: Iterator[Slot], exclude: Collection[str]) -> Iterator[Task]:
        tasks = self._source.tasks(split, seed, slots, exclude)
        return (task for task in tasks if int.from_bytes(content_key(task["question"])) not in self._taken)


def task_files(entries: Sequence[SourceEntry]) -> dict[str, TaskFile]:
    """By label. They are read, and their faults are reported, once for as long as they stay the same."""
    files = [entry for entry in entries if not entry.is_generated]
    pins = tuple(pin_files(_files_of(entry)) for entry in files)
    return _read(tuple(entry.model_dump_json() for entry in files), len(entries) > 1, pins) if files else {}


@functools.lru_cache(maxsize=4)
def _read(entries: tuple[str, ...], is_mixed: bool, pins: tuple[str, ...]) -> dict[str, TaskFile]:
    files = []
    for entry in map(SourceEntry.model_validate_json, entries):
        # In a mix, ids must not clash, and the report should show each source apart.
        prefix, category = (f"{entry.label}#", Path(entry.label).name) if is_mixed else ("", "general")
        files.append(TaskFile(entry.label, TaskRows(entry.name, _files_of(entry), entry.columns, category), prefix))
    leave_out_repeats(files)
    for note in (note for file in files for note in file.notes):
        logger.warning("%s", note)
    return {file.name: file for file in files}


def _files_of(entry: SourceEntry) -> list[DataFile]:
    held_out = locate(entry.holdout, entry.holdout_subset) if entry.holdout else []
    return [*locate(entry.name, entry.subset), *(file._replace(split="holdout") for file in held_out)]


def _refuse_unfit(file: TaskFile, verifiers: Sequence[str]) -> None:
    if not file.sizes()["train"]:
        raise InputError(f"{file.name}: none of its {len(file.rows):,} rows is in the training split. Add rows.")
    if (place := file.rows.without_answer()) and (needy := [name for name in verifiers if name in _NEED_AN_ANSWER]):
        raise InputError(
            f"{place}: the row has no answer, which the {needy[0]} verifier needs. Fill it in. "
            f"If its column has an unusual name: {how_to_map('answer', 'NAME')}"
        )
