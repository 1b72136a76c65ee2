"""Read a text file however an editor or a shell has saved it."""

import codecs
import logging
from pathlib import Path
from typing import TextIO

from verigrad.errors import InputError

logger = logging.getLogger(__name__)


def read_text(path: Path, max_bytes: int) -> str:
    try:
        if path.stat().st_size > max_bytes:
            raise InputError(f"{path}: is larger than the limit of {max_bytes // 2**20} MiB.")
        with open_text(path, str(path)) as file:
            return file.read()
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}.") from error


def open_text(path: Path, name: str) -> TextIO:
    """UTF-8 or UTF-16, with or without a byte-order mark, or else Windows-1252. Lines end in a newline."""
    with path.open("rb") as file:
        head = file.read(2)
    if head in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        encodings = ["utf-16"]
    elif 0 in head:
        encodings = ["utf-16-be" if head[0] == 0 else "utf-16-le"]
    else:
        encodings = ["utf-8-sig", "cp1252"]
    for encoding in encodings:
        if _is_text(path, encoding):
            if encoding == "cp1252":
                logger.warning("%s: is not UTF-8, so it is read as Windows-1252. Check its accented letters.", name)
            return path.open(encoding=encoding)
    raise InputError(f"{name}: is not text. Save it as UTF-8.")


def _is_text(path: Path, encoding: str) -> bool:
    try:
        with path.open(encoding=encoding) as file:
            return not any("\0" in piece for piece in iter(lambda: file.read(2**20), ""))
    except UnicodeError:
        return False
