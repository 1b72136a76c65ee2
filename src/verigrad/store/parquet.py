"""A run's tables on disk, one at a time or over all its rounds. Each is checked when it is written and read."""

import json
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from verigrad.store.files import FORMAT_VERSION, TableError, check_format_version, numbered_files, replacing
from verigrad.store.run_folder import ROUND_TABLES, RunFolder
from verigrad.store.tables import kind_metadata, kind_of, make_table, with_later_columns
from verigrad.types import Row
from verigrad.util.errors import InputError

_VERSION, _KEY = b"verigrad.format_version", b"verigrad.key"
_NOTE = b"verigrad.side_inputs"
_RESTORE = "Restore it, with `dvc checkout --force` if the run was recorded, or run the pipeline in another folder."


def write_table(path: Path, name: str, table: pa.Table, key: str, note: dict[str, Any] | None = None) -> None:
    """`key` says which configuration the table was made under, and `note` what else it depends on."""
    _checked(name, table, path)
    metadata = {_VERSION: str(FORMAT_VERSION), _KEY: key, **kind_metadata(kind_of(table))}
    if note:
        metadata[_NOTE] = json.dumps(note)
    with replacing(path) as temporary:
        pq.write_table(table.replace_schema_metadata(metadata), temporary, write_page_checksum=True)


def read_table(path: Path, name: str) -> pa.Table:
    """With the columns that have been added since it was written."""
    return _checked(name, with_later_columns(name, read_as_stored(path)), path)


def _checked(name: str, table: pa.Table, path: Path) -> pa.Table:
    # pandera is slow to import, and a pipeline is planned, or refused, before any table is read.
    from verigrad.store.schemas import check_table

    return check_table(name, table, path)


def read_as_stored(path: Path) -> pa.Table:
    try:
        # These tables are small, so handing their columns to threads costs more than reading them.
        table = pq.ParquetFile(path, page_checksum_verification=True, pre_buffer=False).read(use_threads=False)
    except FileNotFoundError as error:
        raise TableError(f"{path}: is missing. {_RESTORE}") from error
    except (OSError, ValueError, pa.ArrowException) as error:
        raise TableError(
            f"{path}: is not a readable Parquet file: {str(error).strip().rstrip('.')}. {_RESTORE}"
        ) from error
    check_format_version((table.schema.metadata or {}).get(_VERSION, b"").decode(errors="replace") or None, path)
    return table


def key_of(table: pa.Table) -> str:
    return str(table.schema.metadata.get(_KEY, b"").decode())


def note_of(table: pa.Table) -> dict[str, Any]:
    return dict(json.loads(table.schema.metadata.get(_NOTE, b"{}")))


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
