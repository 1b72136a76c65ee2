"""A pipeline's sources, as one."""

import functools
import logging
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from verigrad.config.reward import VerifierEntry
from verigrad.config.schema import Pipeline
from verigrad.config.sources import SourceEntry
from verigrad.errors import InputError
from verigrad.problems.source import Slot, Source, Split, Task, TaskSource
from verigrad.sources.columns import how_to_map
from verigrad.sources.generator import generated_source
from verigrad.sources.left_out import columns_for_rewards, left_out_note, refuse_lost_columns
from verigrad.sources.locate import DataFile, locate, pin_files
from verigrad.sources.task_file import TaskFile, leave_out_repeats
from verigrad.sources.task_rows import TaskRows
from verigrad.sources.understanding import content_key
from verigrad.verifiers import NEED_AN_ANSWER
from verigrad.verifiers.rows import plain_name

logger = logging.getLogger(__name__)


def task_source(config: Pipeline) -> TaskSource:
    entries, files = config.tasks.entries, files_of(config)
    sources: list[Source] = []
    for entry in entries:
        if entry.label in files:
            _refuse_unfit(files[entry.label], entry.verifiers or config.reward.verifiers, config.prompt.columns)
            sources.append(files[entry.label])
        else:
            source = generated_source(entry, steps=config.tasks.steps, shown=config.prompt.columns)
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


def files_of(config: Pipeline) -> dict[str, TaskFile]:
    """A pipeline's task files, by label."""
    return task_files(config.tasks.entries, config.prompt.columns)


def task_files(entries: Sequence[SourceEntry], shown: tuple[str, ...] = ()) -> dict[str, TaskFile]:
    """Read the files among the sources, and report their faults, once for as long as they stay the same.

    They are given by label. `shown` are the columns that the prompt names.
    """
    files = [entry for entry in entries if not entry.is_generated]
    pins = tuple(pin_files(_data_files(entry)) for entry in files)
    return _read(tuple(entry.model_dump_json() for entry in files), shown, len(entries) > 1, pins) if files else {}


@functools.lru_cache(maxsize=4)
def _read(
    entries: tuple[str, ...], shown: tuple[str, ...], is_mixed: bool, pins: tuple[str, ...]
) -> dict[str, TaskFile]:
    files = []
    for entry in map(SourceEntry.model_validate_json, entries):
        # In a mix, ids must not clash, and the report should show each source apart.
        prefix, category = (f"{entry.label}#", Path(entry.label).name) if is_mixed else ("", "general")
        rows = TaskRows(entry.name, _data_files(entry), entry.columns, category, encoding=entry.encoding, shown=shown)
        files.append(TaskFile(entry.label, rows, prefix, (entry.holdout_share, entry.validation_share)))
    leave_out_repeats(files)
    for file in files:
        for note in file.notes:
            logger.warning("%s", note)
        if file.rows.left_out:
            logger.warning("%s: %s", file.name, left_out_note(file.rows))
    return {file.name: file for file in files}


def _data_files(entry: SourceEntry) -> list[DataFile]:
    held_out = locate(entry.holdout, entry.holdout_subset) if entry.holdout else []
    return [*locate(entry.name, entry.subset), *(file._replace(split="holdout") for file in held_out)]


def _refuse_unfit(file: TaskFile, verifiers: Sequence[VerifierEntry], shown: Sequence[str]) -> None:
    needy = [verifier.name for verifier in verifiers if verifier.name in NEED_AN_ANSWER]
    place = file.rows.without_answer()
    if place and needy:
        raise InputError(
            f"{place}: the row has no answer, which the {needy[0]} verifier needs. Fill it in. "
            f"If its column has an unusual name: {how_to_map('answer', 'NAME')}"
        )
    for name in shown:
        if plain_name(name) in map(plain_name, file.rows.answer_columns):
            raise InputError(f"prompt.question: {{{name}}} would show the model the answers of {file.name}.")
    refuse_lost_columns(file.rows, columns_for_rewards(verifiers))
    if not file.sizes()["train"]:
        raise InputError(f"{file.name}: none of its {len(file.rows):,} rows is in the training split. Add rows.")
