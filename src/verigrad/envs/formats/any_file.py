"""Choose a reader by what a file holds. Its name only settles a doubt."""

import bz2
import gzip
import lzma
import re
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from verigrad.envs.formats.arrow_rows import arrow_rows
from verigrad.envs.formats.delimited import delimited_rows
from verigrad.envs.formats.grid import HeaderScore
from verigrad.envs.formats.json_rows import json_rows
from verigrad.envs.formats.limits import MAX_ROWS, TOO_MANY_ROWS, Allowance
from verigrad.envs.formats.workbook import workbook_rows
from verigrad.util.errors import InputError
from verigrad.util.text_file import open_text

MAX_UNPACKED_BYTES = 2**30
Rows = Iterator[tuple[int, dict[str, Any]]]

SUFFIXES = (".gz", ".bz2", ".xz")
_OPENERS: dict[bytes, Any] = {rb"\x1f\x8b": gzip.open, rb"BZh\d1AY&SY": bz2.open, rb"\xfd7zXZ\x00": lzma.open}
_NOT_READ = {
    b"\xd0\xcf\x11\xe0": "is an old .xls workbook, or has a password. Save it as .xlsx or CSV.",
    b"\x28\xb5\x2f\xfd": "is compressed with Zstandard. Unpack it with unzstd.",
    b"version https://git-lfs": "is only a Git LFS pointer. Fetch the file with `git lfs pull`.",
}


def read_rows(
    path: Path,
    score: HeaderScore,
    *,
    sheet: str | None = None,
    name: str | None = None,
    encoding: str | None = None,
    allowance: Allowance | None = None,
) -> Rows:
    """Each row with its number: a line of text, a row of a sheet, or a record counted from 1.

    The files of one source share an `allowance`.
    """
    name, allowance = name or str(path), allowance or Allowance([path])
    try:
        with ExitStack() as stack:
            if opener := _opener_for(_head(path)):
                path = stack.enter_context(_unpacked(path, name, opener, allowance))
            rows = _rows(path, name, score, sheet, encoding, allowance)
            for count, row in enumerate(rows, start=1):
                if count > MAX_ROWS:
                    raise InputError(f"{name}: {TOO_MANY_ROWS}")
                if not allowance.rows_left:
                    allowance.check(name, rows=1)
                allowance.rows_left -= 1
                yield row
    except OSError as error:
        raise InputError(f"{name}: cannot be read: {error.strerror}.") from error


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(32)


def _rows(
    path: Path, name: str, score: HeaderScore, sheet: str | None, encoding: str | None, allowance: Allowance
) -> Rows:
    head = _head(path)
    for signature, cause in _NOT_READ.items():
        if head.startswith(signature):
            raise InputError(f"{name}: {cause}")
    if head.startswith(b"PK\x03\x04"):
        return workbook_rows(path, name, score, sheet, allowance)
    if sheet is not None:
        raise InputError(f"{name}: is not a workbook or a data set, so it has no subset '{sheet}'.")
    if head.startswith((b"PAR1", b"\xff\xff\xff\xff")):
        return arrow_rows(path, name, allowance, is_parquet=head.startswith(b"PAR1"))
    return _text_rows(path, name, score, encoding, allowance)


def _text_rows(path: Path, name: str, score: HeaderScore, encoding: str | None, allowance: Allowance) -> Rows:
    with open_text(path, name, encoding) as file:
        opening = file.read(4096).lstrip("\ufeff").lstrip()
        suffix = path.suffix.lower()
        file.seek(0)
        looks_like_json = opening.startswith("{") or (opening.startswith("[") and suffix not in (".csv", ".tsv"))
        if looks_like_json or suffix in (".json", ".jsonl", ".ndjson"):
            yield from json_rows(file, name, score, allowance)
        else:
            yield from delimited_rows(file, name, score, allowance)


def _opener_for(head: bytes) -> Any:
    """The function that opens a file with these first bytes, or None if it is not compressed."""
    return next((opener for signature, opener in _OPENERS.items() if re.match(signature, head)), None)


@contextmanager
def _unpacked(path: Path, name: str, opener: Any, allowance: Allowance) -> Iterator[Path]:
    """A temporary copy, since every reader goes back to the start of its file."""
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, path.stem if path.suffix.lower() in SUFFIXES else path.name)
        try:
            with opener(path) as packed, copy.open("wb") as plain:
                while piece := packed.read(2**22):
                    if plain.tell() + len(piece) > MAX_UNPACKED_BYTES:
                        raise InputError(f"{name}: unpacks to more than the limit of {MAX_UNPACKED_BYTES >> 30} GiB.")
                    # Python may need four bytes for each character, and JSON writes a wide one as an escape.
                    is_narrow = piece.isascii() and b"\\u" not in piece
                    allowance.spend(name, text=len(piece) * (1 if is_narrow else 4))
                    plain.write(piece)
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            raise InputError(f"{name}: is compressed, and cannot be unpacked: {error}.") from error
        except MemoryError as error:
            raise InputError(f"{name}: asks for more memory to be unpacked than there is.") from error
        yield copy
