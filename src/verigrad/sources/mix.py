"""A pipeline's sources, as one."""

import functools
import logging
from collections.abc import Sequence
from pathlib import Path

from verigrad.config.schema import Pipeline
from verigrad.config.sources import SourceEntry
from verigrad.errors import InputError
from verigrad.problems import FAMILIES
from verigrad.problems.source import Source, TaskSource
from verigrad.problems.steps import step_by_step
from verigrad.rewards.built_in import NEED_AN_ANSWER
from verigrad.rewards.judge import verifiers_by_source
from verigrad.sources.columns import how_to_map
from verigrad.sources.generator import Generator
from verigrad.sources.locate import DataFile, locate, pin_files
from verigrad.sources.task_file import TaskFile, leave_out_repeats
from verigrad.sources.task_rows import TaskRows

logger = logging.getLogger(__name__)


def task_source(config: Pipeline) -> TaskSource:
    entries, verifiers = config.tasks.entries, verifiers_by_source(config)
    files = task_files(entries)
    sources: list[Source] = []
    for entry in entries:
        if entry.name in FAMILIES:
            family = FAMILIES[entry.name]
            sources.append(step_by_step(family, config.reward.partial_credit) if config.tasks.steps else family)
        elif entry.name in files:
            _refuse_unfit(files[entry.name], [verifier.name for verifier in verifiers[entry.name]])
            sources.append(files[entry.name])
        else:
            sources.append(Generator(entry.name, entry.columns))
    return TaskSource(sources, config.tasks.levels, [entry.weight for entry in entries])


def task_files(entries: Sequence[SourceEntry]) -> dict[str, TaskFile]:
    """By name. They are read, and their faults are reported, once for as long as they stay the same."""
    files = [entry for entry in entries if not entry.is_generated]
    pins = tuple(pin_files(_files_of(entry)) for entry in files)
    return _read(tuple(entry.model_dump_json() for entry in files), len(entries) > 1, pins) if files else {}


@functools.lru_cache(maxsize=4)
def _read(entries: tuple[str, ...], is_mixed: bool, pins: tuple[str, ...]) -> dict[str, TaskFile]:
    files = []
    for entry in map(SourceEntry.model_validate_json, entries):
        # In a mix, ids must not clash, and the report should show each source apart.
        prefix, category = (f"{entry.name}#", Path(entry.name).name) if is_mixed else ("", "general")
        files.append(TaskFile(entry.name, TaskRows(entry.name, _files_of(entry), entry.columns, category), prefix))
    leave_out_repeats(files)
    for note in (note for file in files for note in file.notes):
        logger.warning("%s", note)
    return {file.name: file for file in files}


def _files_of(entry: SourceEntry) -> list[DataFile]:
    held_out = [file._replace(split="holdout") for file in locate(entry.holdout, entry.subset)] if entry.holdout else []
    return [*locate(entry.name, entry.subset), *held_out]


def _refuse_unfit(file: TaskFile, verifiers: Sequence[str]) -> None:
    if not file.sizes()["train"]:
        raise InputError(f"{file.name}: none of its {len(file.rows):,} rows is in the training split. Add rows.")
    if (place := file.rows.without_answer()) and (needy := [name for name in verifiers if name in NEED_AN_ANSWER]):
        raise InputError(
            f"{place}: the row has no answer, which the {needy[0]} verifier needs. Fill it in. "
            f"If its column has an unusual name: {how_to_map('answer', 'NAME')}"
        )
