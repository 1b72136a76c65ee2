"""Choose a reader by what a file holds. Its name only settles a doubt."""

import itertools
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from verigrad.errors import InputError
from verigrad.formats.arrow_rows import arrow_rows
from verigrad.formats.compressed import opener_for, unpacked
from verigrad.formats.delimited import delimited_rows
from verigrad.formats.grid import HeaderScore
from verigrad.formats.json_rows import json_rows
from verigrad.formats.workbook import workbook_rows
from verigrad.text_file import open_text

MAX_BYTES = 2**32
# A small file may unpack to any size, and its text is held in memory.
MAX_UNPACKED_BYTES = 2**30
MAX_ROWS = 5_000_000
Rows = Iterator[tuple[int, dict[str, Any]]]

_NOT_READ = {
    b"\xd0\xcf\x11\xe0": "is an old .xls workbook, or has a password. Save it as .xlsx or CSV.",
    b"\x28\xb5\x2f\xfd": "is compressed with Zstandard. Unpack it with unzstd.",
    b"version https://git-lfs": "is only a Git LFS pointer. Fetch the file with `git lfs pull`.",
}


def read_rows(
    path: Path, score: HeaderScore, *, sheet: str | None = None, name: str | None = None, encoding: str | None = None
) -> Rows:
    """Each row with its number: a line of text, a row of a sheet, or a record counted from 1."""
    name = name or str(path)
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{name}: is larger than the limit of {MAX_BYTES >> 30} GiB.")
        with ExitStack() as stack:
            if opener := opener_for(_head(path)):
                path = stack.enter_context(unpacked(path, name, opener, MAX_UNPACKED_BYTES))
            rows = _rows(path, name, score, sheet, encoding)
            yield from itertools.islice(rows, MAX_ROWS)
            if next(rows, None):
                raise InputError(f"{name}: has more than the limit of {MAX_ROWS:,} rows.")
    except OSError as error:
        raise InputError(f"{name}: cannot be read: {error.strerror}.") from error


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(32)


def _rows(path: Path, name: str, score: HeaderScore, sheet: str | None, encoding: str | None) -> Rows:
    head = _head(path)
    for signature, cause in _NOT_READ.items():
        if head.startswith(signature):
            raise InputError(f"{name}: {cause}")
    if head.startswith(b"PK\x03\x04"):
        return workbook_rows(path, name, score, sheet)
    if sheet is not None:
        raise InputError(f"{name}: is not a workbook or a data set, so it has no subset '{sheet}'.")
    if head.startswith((b"PAR1", b"\xff\xff\xff\xff")):
        return arrow_rows(path, name, is_parquet=head.startswith(b"PAR1"))
    return _text_rows(path, name, score, encoding)


def _text_rows(path: Path, name: str, score: HeaderScore, encoding: str | None) -> Rows:
    with open_text(path, name, encoding) as file:
        opening = file.read(4096).lstrip("\ufeff").lstrip()
        suffix = path.suffix.lower()
        file.seek(0)
        looks_like_json = opening.startswith("{") or (opening.startswith("[") and suffix not in (".csv", ".tsv"))
        if looks_like_json or suffix in (".json", ".jsonl", ".ndjson"):
            yield from _unwrapped(json_rows(file, name), name, score)
        else:
            yield from delimited_rows(file, name, score)


def _unwrapped(rows: Rows, name: str, score: HeaderScore) -> Rows:
    """A file may be one object that holds its rows, in a list or by their ids. Those are numbered from 1."""
    top = list(itertools.islice(rows, 2))
    if len(top) != 1:
        return itertools.chain(top, rows)
    whole = top[0][1]
    if not score(list(whole)) and _holds_rows(list(whole.values())) and all(score(list(row)) for row in whole.values()):
        return enumerate(({"id": key} | row for key, row in whole.items()), start=1)
    # A list with a known name is a part of this one row, as its options or its messages are.
    lists = {key: value for key, value in whole.items() if _holds_rows(value) and not score([key])}
    lists = {key: value for key, value in lists.items() if score(list(value[0])) >= score(list(whole))}
    if len(lists) > 1:
        raise InputError(f"{name}: holds several lists of rows ({', '.join(lists)}). Put each in its own file.")
    if not lists:
        return iter(top)
    # What stands beside the list, such as an instruction, holds for each row.
    shared = {key: value for key, value in whole.items() if isinstance(value, str) and score([key]) and key != "id"}
    return enumerate((shared | row for row in lists.popitem()[1]), start=1)


def _holds_rows(value: Any) -> bool:
    return bool(value) and isinstance(value, list) and all(isinstance(item, dict) for item in value)
