"""Take a generation's snapshot: copy its task files, find the rows that are new, and keep the line's examples."""

import filecmp
import os
import shutil
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from verigrad.envs.episodes.opening import reset_arguments
from verigrad.envs.sources.locate import Snapshot, locate, read_keys
from verigrad.envs.sources.mix import files_of, task_at
from verigrad.envs.sources.row_reader import for_table
from verigrad.envs.sources.task_file import LEFT_OUT, TaskFile, key_of_task
from verigrad.store.files import read_json, replacing, write_json
from verigrad.store.parquet import read_table, read_whole_table, write_table
from verigrad.store.run_folder import RunFolder
from verigrad.store.tables import make_table
from verigrad.text.settings import TextPipeline
from verigrad.text.splits import draw_split
from verigrad.types import Task
from verigrad.util.errors import InputError
from verigrad.util.hashing import digest

_OF_LINES = (".csv", ".tsv", ".jsonl", ".ndjson")
# A file that was written to this recently may be in the middle of a row.
_QUIET_SECONDS = 60
# More than this after the last whole row means a stray quote, and not a row that is being written.
_LONGEST_UNFINISHED_ROW = 1 << 16


def snapshot_of(folder: RunFolder) -> Snapshot:
    return Snapshot(folder.path / "snapshot")


def names_to_copy(config: TextPipeline) -> list[tuple[str, str | None]]:
    """The name and the subset of every file or data set that the pipeline reads tasks from."""
    entries = [entry for entry in (*config.tasks.entries, *config.retention.sources) if not entry.is_generated]
    names = [name for entry in entries for name in entry.locations]
    others = [*_pair_files(config), *filter(None, [config.episodes.examples])]
    return list(dict.fromkeys([*names, *((name, None) for name in others)]))


def reading(snapshot: Snapshot, config: TextPipeline) -> TextPipeline:
    """The pipeline, with its tasks read from the snapshot."""
    copies = {name: str(snapshot.files(name, None)[0].path) for name in _pair_files(config)}

    def with_copy(section: Any) -> Any:
        given = section.algorithm.given
        if not (given and given.path in copies):
            return section
        return section.model_copy(
            update={"algorithm": section.algorithm.model_copy(update={"pairs": copies[given.path]})}
        )

    changes = {
        "tasks": config.tasks.model_copy(update={"snapshot": str(snapshot.path)}),
        "phases": {name: with_copy(phase) for name, phase in config.phases.items()},
    }
    return TextPipeline.model_copy(with_copy(config), update=changes)


def take_snapshot(snapshot: Snapshot, config: TextPipeline, start: RunFolder | None, runs: Sequence[RunFolder]) -> None:
    """Copy the files, and note their rows. The generation trains from the run `start`, if any, the first of `runs`."""
    shutil.rmtree(snapshot.path, ignore_errors=True)
    _copy_files(snapshot, config, snapshot_of(runs[0]) if runs else None)
    _write_keys(snapshot.trained, _trained_on(start) if start else [])
    config = reading(snapshot, config)

    known = np.array([], np.uint64)
    if start and snapshot_of(start).rows.exists():
        known = read_keys(snapshot_of(start).rows)
    rows, new = [], []
    for file in files_of(config).values():
        in_use = np.flatnonzero(file.splits != LEFT_OUT)
        hashes = np.array([_hash_row(file, index) for index in in_use.tolist()], np.uint64)
        rows += hashes.tolist()
        new += file.keys[in_use[~np.isin(hashes, known)]].tolist()
    _write_keys(snapshot.rows, rows)
    _write_keys(snapshot.new, new)


def store_examples(snapshot: Snapshot, config: TextPipeline, runs: Sequence[RunFolder]) -> None:
    examples = examples_of_line(reading(snapshot, config), runs)
    write_table(snapshot.examples, "split", make_table("split", examples), key="")


def _pair_files(config: TextPipeline) -> list[str]:
    answers = (phase.algorithm.given for phase in config.by_phase.values())
    return [given.path for given in answers if given and given.path and Path(given.path).is_file()]


def _copy_files(snapshot: Snapshot, config: TextPipeline, earlier: Snapshot | None) -> None:
    sources = []
    count = 0
    for name, subset in names_to_copy(config):
        files = []
        for file in locate(name, subset):
            copy = f"{count}/{file.path.name}"
            count += 1
            _copy(file.path, snapshot.path / copy, earlier.path / copy if earlier else None)
            files.append({"copy": copy, "original": str(file.path), "split": file.split, "sheet": file.sheet})
        sources.append({"name": name, "subset": subset, "files": files})
    write_json(snapshot.index, {"sources": sources})


def _copy(original: Path, copy: Path, earlier: Path | None) -> None:
    if not os.access(original, os.R_OK):
        raise InputError(f"{original}: cannot be read.")
    with replacing(copy) as temporary:
        # A file that has not changed takes no more room. Not every file system has hard links.
        with suppress(OSError):
            if earlier and filecmp.cmp(original, earlier, shallow=False):
                temporary.hardlink_to(earlier)
                return
        shutil.copyfile(original, temporary)
        if original.suffix.lower() in _OF_LINES and time.time() - original.stat().st_mtime < _QUIET_SECONDS:
            _cut_unfinished_row(temporary, has_quoted_cells=original.suffix.lower().endswith("sv"))


def _cut_unfinished_row(path: Path, *, has_quoted_cells: bool) -> None:
    """Cut off a last row that is still being written, which could read as a whole one with another answer."""
    with path.open("rb+") as file:
        whole = position = quotes = 0
        for line in file:
            position += len(line)
            quotes += line.count(b'"') * has_quoted_cells
            if line.endswith(b"\n") and quotes % 2 == 0:
                whole = position
        file.seek(whole)
        rest = file.read(_LONGEST_UNFINISHED_ROW + 1)
        # In UTF-16, a line's end has a zero byte too.
        is_a_row = len(rest) <= _LONGEST_UNFINISHED_ROW and b"\0" not in rest
        if whole and is_a_row and not rest.endswith(b"\n"):
            file.truncate(whole)


def _hash_row(file: TaskFile, index: int) -> int:
    task = for_table(file.rows[index])
    return int(digest(task["question"], task["answer"], task["row"]), 16)


def _write_keys(path: Path, keys: Iterable[int]) -> None:
    with replacing(path) as temporary, temporary.open("wb") as file:
        np.save(file, np.array(sorted(set(keys)), np.uint64))


def _trained_on(run: RunFolder) -> Iterator[int]:
    """The questions that a run, or any that it descends from, trained on or showed as solved examples."""
    for table in (read_whole_table(run, "tasks"), read_table(run.split("examples"), "split")):
        yield from map(key_of_task, table.to_pylist())
    earlier = snapshot_of(run).trained
    if earlier.exists():
        yield from read_keys(earlier).tolist()


def examples_of_line(config: TextPipeline, runs: Sequence[RunFolder]) -> list[Task]:
    """The line's solved examples: those of the first of `runs` that has any, and new ones for new sources."""
    # A file of examples is read as it is now, like a mended answer.
    if config.episodes.examples:
        return list(draw_split(config, "examples").to_pylist())
    run = next((run for run in runs if run.split("examples").exists() and run.config.exists()), None)
    kept = []
    if run and read_json(run.config)["config"]["prompt"]["examples"] == config.prompt.examples:
        kept = read_table(run.split("examples"), "split").to_pylist()
    drawn = draw_split(config, "examples").to_pylist()
    files = files_of(config)
    examples = []
    labels = [entry.label for entry in config.tasks.entries]
    for label in labels:
        own = []
        for task in kept:
            current = _as_in(files[label], task, config) if label in files else None
            # A file that was renamed still has its examples.
            if task["source"] == label or (current and task["source"] not in labels):
                own.append(current or task)
        examples += own[: config.prompt.examples] or [task for task in drawn if task["source"] == label]
    return examples


def _as_in(file: TaskFile, example: Task, config: TextPipeline) -> Task | None:
    """The example as the file has it now, so that a mended answer reaches the prompt."""
    found = file.rows_of(example)
    task = task_at(file, found[0], config) if len(found) else None
    if not (task and (task["answer"] or "transcript" in task)):
        return None
    # Another seed could add another text, and the prompt would change from one generation to the next.
    is_unchanged = task["answer"] == example["answer"] and reset_arguments(task) == reset_arguments(example)
    return example | {"source": file.name} if config.episodes.environment and is_unchanged else task
