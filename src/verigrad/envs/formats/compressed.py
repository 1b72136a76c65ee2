"""Unpack a file that gzip, bzip2 or xz has compressed."""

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

from verigrad.envs.formats.limits import Allowance
from verigrad.util.errors import InputError

SUFFIXES = (".gz", ".bz2", ".xz")
_OPENERS: dict[bytes, Any] = {rb"\x1f\x8b": gzip.open, rb"BZh\d1AY&SY": bz2.open, rb"\xfd7zXZ\x00": lzma.open}


def opener_for(head: bytes) -> Any:
    """The function that opens a file with these first bytes, or None if it is not compressed."""
    return next((opener for signature, opener in _OPENERS.items() if re.match(signature, head)), None)


@contextmanager
def unpacked(path: Path, name: str, opener: Any, max_bytes: int, allowance: Allowance) -> Iterator[Path]:
    """A temporary copy, since every reader goes back to the start of its file."""
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, path.stem if path.suffix.lower() in SUFFIXES else path.name)
        try:
            with opener(path) as packed, copy.open("wb") as plain:
                while piece := packed.read(2**22):
                    if plain.tell() + len(piece) > max_bytes:
                        raise InputError(f"{name}: unpacks to more than the limit of {max_bytes >> 30} GiB.")
                    # Python may need four bytes for each character, and JSON writes a wide one as an escape.
                    is_narrow = piece.isascii() and b"\\u" not in piece
                    allowance.spend(name, text=len(piece) * (1 if is_narrow else 4))
                    plain.write(piece)
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            raise InputError(f"{name}: is compressed, and cannot be unpacked: {error}.") from error
        except MemoryError as error:
            raise InputError(f"{name}: asks for more memory to be unpacked than there is.") from error
        yield copy
