"""Choose a reader by what a file holds. Its name only settles a doubt."""

import bz2
import gzip
import lzma
import re
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from verigrad.envs.formats.arrow_rows import arrow_rows
from verigrad.envs.formats.delimited import delimited_rows
from verigrad.envs.formats.grid import HeaderScore, Rows
from verigrad.envs.formats.json_rows import json_rows
from verigrad.envs.formats.limits import Allowance, check_row_count
from verigrad.envs.formats.workbook import workbook_rows
from verigrad.util.errors import InputError
from verigrad.util.text_file import open_text

MAX_UNPACKED_BYTES = 2**30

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
        with _unpacked(path, name, allowance) as plain:
            for count, row in enumerate(_rows(plain, name, score, sheet, encoding, allowance), start=1):
                check_row_count(count, name)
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
        yield from workbook_rows(path, name, score, sheet, allowance)
    elif sheet is not None:
        raise InputError(f"{name}: is not a workbook or a data set, so it has no subset '{sheet}'.")
    elif head.startswith((b"PAR1", b"\xff\xff\xff\xff")):
        yield from arrow_rows(path, name, allowance, is_parquet=head.startswith(b"PAR1"))
    else:
        with open_text(path, name, encoding) as file:
            opening = file.read(4096).lstrip("\ufeff").lstrip()
            suffix = path.suffix.lower()
            file.seek(0)
            looks_like_json = opening.startswith("{") or (opening.startswith("[") and suffix not in (".csv", ".tsv"))
            read = json_rows if looks_like_json or suffix in (".json", ".jsonl", ".ndjson") else delimited_rows
            yield from read(file, name, score, allowance)


@contextmanager
def _unpacked(path: Path, name: str, allowance: Allowance) -> Iterator[Path]:
    """The file, or a temporary plain copy if it is compressed, since every reader goes back to its file's start."""
    head = _head(path)
    opener = next((opener for signature, opener in _OPENERS.items() if re.match(signature, head)), None)
    if not opener:
        yield path
        return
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
