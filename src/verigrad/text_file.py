"""Read a text file however an editor or a shell has saved it."""

import codecs
from pathlib import Path

from verigrad.errors import InputError


def read_text(path: Path, max_bytes: int) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}.") from error
    return decode_text(data, str(path), max_bytes)


def decode_text(data: bytes, name: str, max_bytes: int) -> str:
    """UTF-8 or UTF-16, with or without a byte-order mark, or else Windows-1252. Lines end in a newline."""
    if len(data) > max_bytes:
        raise InputError(f"{name}: is larger than the limit of {max_bytes // 2**20} MiB.")
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encodings = ["utf-16"]
    elif 0 in data[:2]:
        encodings = ["utf-16-be" if data[0] == 0 else "utf-16-le"]
    else:
        encodings = ["utf-8-sig", "cp1252"]
    for encoding in encodings:
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return text.replace("\r\n", "\n").replace("\r", "\n")
    raise InputError(f"{name}: is not text. Save it as UTF-8.")
