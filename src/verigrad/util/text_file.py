"""Read a text file however an editor or a shell has saved it."""

import functools
import itertools
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from verigrad.util.errors import InputError

logger = logging.getLogger(__name__)

# What editors and spreadsheets save. Among all that it knows, chardet takes a short file for one from DOS.
_ENCODINGS = (
    "ascii utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 "
    "cp1250 cp1251 cp1252 cp1253 cp1254 cp1255 cp1256 cp1257 cp874 koi8-r gb18030 big5 cp932 euc-jp cp949"
).split()
_CHUNK, _SAMPLE = 2**16, 2**23


def read_text(path: Path, max_bytes: int) -> str:
    try:
        if path.stat().st_size > max_bytes:
            raise InputError(f"{path}: is larger than the limit of {max_bytes // 2**20} MiB.")
        with open_text(path, str(path)) as file:
            return file.read()
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}.") from error


@contextmanager
def open_text(path: Path, name: str, encoding: str | None = None) -> Iterator[TextIO]:
    """Open a file in the stated encoding, or else in the one that chardet finds. Lines end in a newline."""
    encoding = encoding or _detect(path, name)
    try:
        with path.open(encoding=encoding) as file:
            yield file
    except UnicodeError as error:
        raise InputError(f"{name}: is not text in {encoding}. Save it as UTF-8, or correct `encoding`.") from error


def _detect(path: Path, name: str) -> str:
    import chardet

    with path.open("rb") as file:
        start = file.read(_CHUNK)
        # The only accent may be on the last line.
        chunks = itertools.chain([start], iter(functools.partial(file.read, _CHUNK), b""))
        data = next((chunk + file.read(_SAMPLE) for chunk in chunks if not chunk.isascii()), start)
        # chardet forgives half a character at the end only if it has cut the data itself.
        length = len(data) - 4 if file.read(1) else len(data) + 1
    found = chardet.detect(data, max_bytes=length, include_encodings=_ENCODINGS, compat_names=False)
    encoding = found["encoding"]
    if encoding is None:
        raise InputError(f"{name}: is not text. Save it as UTF-8.")
    if not encoding.startswith(("ascii", "utf")):
        logger.warning(
            "%s: is not UTF-8, and is read as %s. If its letters look wrong, save it as UTF-8.", name, encoding
        )
    return encoding
