"""Look through a workbook's XML, to refuse one that is too large and to choose a reader for any other."""

import re
import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from verigrad.envs.formats.limits import CELL_TOO_LARGE, MAX_CELL, MAX_ROWS, TOO_MANY_ROWS, Allowance
from verigrad.util.errors import InputError

MAX_UNPACKED_BYTES = 2**31
# Real workbooks have about one XML element for each byte of the file, or fewer.
_ELEMENTS_A_BYTE, _ELEMENTS_OF_ANY = 5, 1_000_000
# XML writes a byte in up to 7, as in `_x000D_`.
_LONGEST_TEXT = 7 * MAX_CELL
# The built-in formats that shape a number, or one of the workbook's own.
_SHAPES_NUMBERS = re.compile(rb'<xf [^>]*numFmtId="(?:[1-4]|9|10|3[7-9]|40)"|formatCode="[#,]*0')
_SHARED_TEXT = re.compile(rb"<(?:\w+:)?si[\s/>]")
_USE_OF_SHARED_TEXT = re.compile(rb't="s"[^>]*>\s*<(?:\w+:)?v>(\d{1,9})(?:<|\Z)')


def is_ordinary(path: Path, name: str, allowance: Allowance) -> bool:
    """Whether the quick reader can be trusted with it.

    That reader sees no number formats, copies a shared text into every cell that shows it, and takes memory for
    every empty cell up to the farthest full one.
    """
    size = path.stat().st_size
    max_elements = max(_ELEMENTS_OF_ANY, _ELEMENTS_A_BYTE * size)
    ordinary, elements, lengths, uses = True, 0, [], []
    with zipfile.ZipFile(path) as archive:
        if not any(member.lower().endswith("workbook.xml") for member in archive.namelist()):
            raise InputError(f"{name}: is not a readable xlsx workbook. Save it as .xlsx or CSV, or unpack it.")
        unpacked = sum(member.file_size for member in archive.infolist())
        if unpacked > MAX_UNPACKED_BYTES:
            raise InputError(
                f"{name}: unpacks to more than the limit of {MAX_UNPACKED_BYTES >> 30} GiB. Save it as CSV."
            )
        allowance.check(name, text=unpacked)
        for member in archive.infolist():
            # Neither reader opens these.
            if member.filename.startswith(("xl/media/", "xl/calcChain")):
                continue
            place, rows, offset, starts = f"{name}: {member.filename}", 0, 0, []
            for piece in _pieces(archive, member, place):
                elements += piece.count(b"<") - piece.count(b"</")
                if elements > max_elements:
                    raise InputError(
                        f"{place}: has more than the limit of {max_elements:,} XML elements for a file of its size."
                    )
                if b"<!ENTITY" in piece:
                    raise InputError(f"{place}: defines XML entities, which no spreadsheet writes.")
                rows += piece.count(b"</row>") + piece.count(b":row>")
                if rows > MAX_ROWS + 1:
                    raise InputError(f"{name}: {TOO_MANY_ROWS}")
                used = _USE_OF_SHARED_TEXT.findall(piece)
                uses.append(np.fromiter(map(int, used), np.int32))
                if "sharedstrings" in member.filename.lower():
                    starts += [offset + found.start() for found in _SHARED_TEXT.finditer(piece)]
                    offset += len(piece)
                elif "styles" in member.filename:
                    ordinary = ordinary and not _SHAPES_NUMBERS.search(piece)
                elif ordinary:
                    # A real row takes over 10 bytes of the file.
                    near = max(10_000, min(rows, size // 10))
                    ordinary = len(used) == piece.count(b't="s"') and not _has_odd_cell(piece, near)
            lengths += np.diff([*starts, offset]).tolist()
    indices = np.concatenate(uses)
    if not ordinary or indices.max(initial=-1) >= len(lengths) or max(lengths, default=0) > MAX_CELL:
        return False
    return bool(np.array(lengths, np.int64)[indices].sum() <= min(allowance.text_left, MAX_UNPACKED_BYTES))


def _pieces(archive: zipfile.ZipFile, member: zipfile.ZipInfo, place: str) -> Iterator[bytes]:
    """A member's bytes, cut where an element closes."""
    rest = b""
    with archive.open(member) as file:
        while more := file.read(2**22):
            # Without its zero bytes, the markup of UTF-16 is that of UTF-8.
            text = rest + more.replace(b"\0", b"")
            cut = max(text.rfind(b"</"), text.rfind(b"/>") + 2 if b"/>" in text else 0)
            if len(text) - cut > _LONGEST_TEXT:
                raise InputError(f"{place}: {CELL_TOO_LARGE}")
            yield text[:cut]
            rest = text[cut:]
    yield rest


def _has_odd_cell(xml: bytes, rows: int) -> bool:
    """Whether a cell is past column Z, is over twice as far down as `rows`, or is not written in the usual way."""
    first, digits = str(rows)[0], len(str(rows))
    near = rf"(?:\d{{1,{digits - 1}}}|[1-{first}]\d{{{digits - 1}}})"
    odd = rf'c(?=[\s/>])(?! r="[A-Z]{near}"(?: s="\d+"| t="\w+")* ?/?>)'.encode()
    return any(re.search(opening + odd, xml) for opening in (b"<", b":"))
