"""Choose a reader by what a file holds. Its name only settles a doubt."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from verigrad.errors import InputError
from verigrad.formats.delimited import delimited_rows
from verigrad.formats.grid import HeaderScore
from verigrad.formats.json_rows import json_rows
from verigrad.formats.workbook import workbook_rows
from verigrad.text_file import open_text

MAX_BYTES = 2**32
MAX_ROWS = 5_000_000
Rows = Iterator[tuple[int, dict[str, Any]]]

_NOT_READ = {
    b"\xd0\xcf\x11\xe0": "is an old .xls workbook, or has a password. Save it as .xlsx or CSV.",
    b"\x1f\x8b": "is compressed. Unpack it with gunzip.",
    b"version https://git-lfs": "is only a Git LFS pointer. Fetch the file with `git lfs pull`.",
}


def read_rows(path: Path, score: HeaderScore, *, sheet: str | None = None, name: str | None = None) -> Rows:
    """Each row with its number: a line of text, a row of a sheet, or a record counted from 1."""
    name = name or str(path)
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{name}: is larger than the limit of {MAX_BYTES >> 30} GiB.")
        with path.open("rb") as file:
            head = file.read(32)
        for signature, cause in _NOT_READ.items():
            if head.startswith(signature):
                raise InputError(f"{name}: {cause}")
        if head.startswith(b"PK\x03\x04"):
            rows = workbook_rows(path, name, score, sheet)
        elif sheet is not None:
            raise InputError(f"{name}: is not a workbook or a data set, so it has no subset '{sheet}'.")
        elif head.startswith((b"PAR1", b"\xff\xff\xff\xff")):
            rows = _arrow_rows(path, name, is_parquet=head.startswith(b"PAR1"))
        else:
            rows = _text_rows(path, name, score)
        yield from itertools.islice(rows, MAX_ROWS)
        if next(rows, None):
            raise InputError(f"{name}: has more than the limit of {MAX_ROWS:,} rows.")
    except OSError as error:
        raise InputError(f"{name}: cannot be read: {error.strerror}.") from error


def _text_rows(path: Path, name: str, score: HeaderScore) -> Rows:
    with open_text(path, name) as file:
        opening, suffix = file.read(4096).lstrip(), path.suffix.lower()
        file.seek(0)
        looks_like_json = opening.startswith("{") or (opening.startswith("[") and suffix not in (".csv", ".tsv"))
        if looks_like_json or suffix in (".json", ".jsonl", ".ndjson"):
            yield from _unwrapped(json_rows(file, name), name, score)
        else:
            yield from delimited_rows(file, name, score)


def _unwrapped(rows: Rows, name: str, score: HeaderScore) -> Rows:
    """A file may be one object that holds its rows, as in {"data": [...]}. Those are numbered from 1."""
    top = list(itertools.islice(rows, 2))
    if len(top) == 1:
        whole = top[0][1]
        lists = {key: value for key, value in whole.items() if _holds_rows(value) and "role" not in value[0]}
        lists = {key: value for key, value in lists.items() if score(list(value[0])) >= score(list(whole))}
        if len(lists) > 1:
            raise InputError(f"{name}: holds several lists of rows ({', '.join(lists)}). Put each in its own file.")
        top = list(enumerate(lists.popitem()[1], start=1)) if lists else top
    return itertools.chain(top, rows)


def _holds_rows(value: Any) -> bool:
    return bool(value) and isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _as_written(column: Any) -> Any:
    """By way of its text, so that a float32 0.1 does not become 0.10000000149."""
    return column.cast("string").cast("double") if column.type == "float" else column


def _arrow_rows(path: Path, name: str, *, is_parquet: bool) -> Rows:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        batches = pq.ParquetFile(path).iter_batches(4096) if is_parquet else pa.ipc.open_stream(path)
        numbers = itertools.count(1)
        for batch in batches:
            wanted = [column for column in batch.column_names if not column.startswith("__index_level_")]
            columns = [_as_written(batch[column]) for column in wanted]
            yield from ((next(numbers), row) for row in pa.record_batch(columns, wanted).to_pylist())
    except (pa.ArrowException, OSError, KeyError) as error:
        raise InputError(f"{name}: is not a readable {'Parquet' if is_parquet else 'Arrow'} file: {error}") from error
