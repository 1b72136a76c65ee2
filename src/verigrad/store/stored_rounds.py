"""The rounds that a folder holds. Their tables are the record of a run, and a checkpoint is only a shortcut."""

import pyarrow as pa

from verigrad.store.files import numbered_files
from verigrad.store.parquet import key_of, read_table
from verigrad.store.run_folder import ROUND_TABLES, RunFolder
from verigrad.store.tables import kind_of, make_table
from verigrad.types import Row
from verigrad.util.errors import InputError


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
    tables = [read_table(path, name) for path in paths]
    empty = make_table(name, [], kind_of(tables[0]) if tables else "text")
    # An algorithm's own figures may be in some rounds only.
    return pa.concat_tables([empty, *tables], promote_options="default")


def has_validated(metrics: Row) -> bool:
    return any(metrics.get(name) is not None for name in ("validation_accuracy", "validation_return"))


def read_rounds(folder: RunFolder, key: str) -> dict[str, list[Row]]:
    """Check every table of the finished rounds, and return the rows of the two small ones."""
    kept: dict[str, list[Row]] = {"metrics": [], "evaluation": []}
    finished = folder.finished_rounds()
    for number in range(finished + 1 if finished else 0):
        for name in (*ROUND_TABLES, "timings") if number else ["evaluation"]:
            if number and name == "evaluation" and not has_validated(kept["metrics"][-1]):
                continue
            path = folder.round_table(name, number)
            table = read_table(path, name)
            if key_of(table) != key:
                raise InputError(f"{path}: belongs to a run with other settings. Delete {folder.path} to start again.")
            if name in kept:
                kept[name] += table.to_pylist()
    return kept
