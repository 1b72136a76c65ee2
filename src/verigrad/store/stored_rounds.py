"""The rounds that a folder holds. Their tables are the record of a run, and a checkpoint is only a shortcut."""

import logging
import shutil

import pyarrow as pa

from verigrad.errors import InputError
from verigrad.store.files import numbered_files
from verigrad.store.parquet import key_of, read_table
from verigrad.store.run_folder import ROUND_TABLES, RunFolder
from verigrad.tables.columns import Row, make_table

logger = logging.getLogger(__name__)

_KEPT_ASIDE = 3


def key_of_rounds(folder: RunFolder) -> str | None:
    """The key that the finished rounds were made under, if there are any."""
    if finished := folder.finished_rounds():
        return key_of(read_table(folder.round_table("metrics", finished), "metrics"))
    return None


def read_metrics(folder: RunFolder, rounds: int) -> list[Row]:
    tables = (read_table(folder.round_table("metrics", number), "metrics") for number in range(1, rounds + 1))
    return [row for table in tables for row in table.to_pylist()]


def read_whole_table(folder: RunFolder, name: str) -> pa.Table:
    finished = folder.finished_rounds()
    paths = [folder.round_table(name, number) for number in range(1, finished + 1)]
    if name == "evaluation":
        paths = [path for number, path in numbered_files(folder.table_folder(name)).items() if number <= finished]
    return pa.concat_tables([make_table(name, []), *(read_table(path, name) for path in paths)])


def read_rounds(folder: RunFolder, key: str) -> dict[str, list[Row]]:
    """Check every table of the finished rounds, and return the rows of the two small ones."""
    kept: dict[str, list[Row]] = {"metrics": [], "evaluation": []}
    finished = folder.finished_rounds()
    for number in range(finished + 1 if finished else 0):
        for name in ROUND_TABLES if number else ["evaluation"]:
            if number and name == "evaluation" and kept["metrics"][-1]["validation_accuracy"] is None:
                continue
            path = folder.round_table(name, number)
            table = read_table(path, name)
            if key_of(table) != key:
                raise InputError(
                    f"{path}: belongs to a run with other settings. Delete {folder.rounds} to start again."
                )
            if name in kept:
                kept[name] += table.to_pylist()
    return kept


def make_room(folder: RunFolder, key: str, rounds: int) -> None:
    """Leave only finished rounds that a run of `rounds` under `key` can go on from.

    `verigrad run` has refused any others by now. `dvc repro` is there to follow a change, so it sets them aside.
    """
    if (stored_key := key_of_rounds(folder)) and (stored_key != key or folder.finished_rounds() > rounds):
        _set_aside(folder, stored_key)
    if not folder.finished_rounds():
        _bring_back(folder, key, rounds)

    finished = folder.finished_rounds()
    for name in (*ROUND_TABLES, "timings"):
        for number, path in numbered_files(folder.table_folder(name)).items():
            if number > finished or not finished:
                path.unlink()
    for partial in folder.path.rglob(".*.partial"):
        partial.unlink()


def _set_aside(folder: RunFolder, key: str) -> None:
    aside = RunFolder(folder.set_aside / f"{key}-{folder.finished_rounds()}")
    logger.warning(
        "The %d stored rounds do not go with these settings. They are set aside in %s, and come back if theirs do.",
        folder.finished_rounds(),
        aside.path,
    )
    _move_rounds(folder, aside)
    aside.path.touch()
    for old in sorted(folder.set_aside.iterdir(), key=lambda path: path.stat().st_mtime)[:-_KEPT_ASIDE]:
        shutil.rmtree(old)


def _bring_back(folder: RunFolder, key: str, rounds: int) -> None:
    candidates = [RunFolder(path) for path in folder.set_aside.glob(f"{key}-*")]
    if fitting := [aside for aside in candidates if 0 < aside.finished_rounds() <= rounds]:
        aside = max(fitting, key=RunFolder.finished_rounds)
        logger.info("Bringing back the %d rounds that were set aside under these settings.", aside.finished_rounds())
        _move_rounds(aside, folder)
        shutil.rmtree(aside.path)


def _move_rounds(source: RunFolder, target: RunFolder) -> None:
    """The tables go last, so that after a kill the same move is made again."""
    for old, new in [
        (source.checkpoints, target.checkpoints),
        (source.table_folder("timings"), target.table_folder("timings")),
        (source.rounds, target.rounds),
    ]:
        if old.exists():
            shutil.rmtree(new, ignore_errors=True)
            new.parent.mkdir(parents=True, exist_ok=True)
            old.rename(new)
