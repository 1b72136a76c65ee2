"""Excel workbooks. A number becomes the text that the sheet shows, and a date is written as in ISO 8601."""

import io
import itertools
import re
import zipfile
from collections.abc import Iterator
from datetime import date, datetime, time
from decimal import ROUND_HALF_UP, Decimal
from pathlib import Path
from typing import Any

from verigrad.errors import InputError, suggest
from verigrad.formats.grid import HEADER_SEARCH, HeaderScore, NumberedCells, grid_rows

MAX_UNPACKED_BYTES = 2**31
_FIXED_POINT = re.compile(r"(?P<grouped>#,##)?(?P<whole>0+)(?:\.(?P<decimals>0+))?(?P<percent>%)?(?:_.|\\? )*(?:;.*)?")
# The built-in formats of that kind, or one of the workbook's own.
_SHAPES_NUMBERS = re.compile(rb'<xf [^>]*numFmtId="(?:[1-4]|9|10|3[7-9]|40)"|formatCode="[#,]*0')
_PAST_COLUMN_Z = re.compile(rb' r="[A-Z]{2}')


def workbook_rows(path: Path, name: str, score: HeaderScore, sheet: str | None) -> Iterator[tuple[int, dict[str, Any]]]:
    try:
        sheets = _exact_sheets(path) if _needs_care(path, name) else _quick_sheets(path)
        if sheet is not None and sheet not in sheets:
            raise InputError(f"{name}: has no sheet '{sheet}'. {suggest(sheet, sheets)}")
        known = {}
        for title in [sheet] if sheet else list(sheets):
            top = list(itertools.islice(sheets[title], 4 * HEADER_SEARCH))
            sheets[title] = itertools.chain(top, sheets[title])
            # Two names make a header. One does only if no other sheet has more.
            known[title] = min(2, max((score(cells) for _, cells in top), default=0))
        fitting = [title for title, count in known.items() if 0 < count == max(known.values())]
        if len(fitting) > 1:
            raise InputError(
                f"{name}: the sheets {', '.join(fitting)} all hold tasks. Choose one with `subset:` or --subset."
            )
        yield from grid_rows(sheets[sheet or next(iter(fitting or sheets))], name, score)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{name}: is not a readable xlsx workbook: {error}") from error


def _needs_care(path: Path, name: str) -> bool:
    """The quick reader sees no number formats, and takes memory for every empty cell up to the farthest full one."""
    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
            raise InputError(f"{name}: unpacks to more than {MAX_UNPACKED_BYTES >> 30} GiB. Save it as CSV.")
        for member in archive.namelist():
            if not member.startswith(("xl/styles", "xl/worksheets/")):
                continue
            pattern, tail = _SHAPES_NUMBERS if "styles" in member else _PAST_COLUMN_Z, b""
            with archive.open(member) as file:
                while chunk := file.read(2**22):
                    if pattern.search(tail + chunk):
                        return True
                    tail = chunk[-200:]
    return False


def _quick_sheets(path: Path) -> dict[str, Iterator[NumberedCells]]:
    from python_calamine import CalamineWorkbook

    with path.open("rb") as file:
        book = CalamineWorkbook.from_filelike(file)

    def cells(title: str) -> Iterator[NumberedCells]:
        if (sheet := book.get_sheet_by_name(title)).height:
            for number, row in enumerate(sheet.iter_rows(), start=1):
                yield number, [value if isinstance(value, str) else _shown(value, "") for value in row]

    return {title: cells(title) for title in book.sheet_names}


def _exact_sheets(path: Path) -> dict[str, Iterator[NumberedCells]]:
    import openpyxl

    def cells(sheet: Any) -> Iterator[NumberedCells]:
        # The stated size is often wrong, and rows past it would be dropped.
        sheet.reset_dimensions()
        width = 0
        for number, row in enumerate(sheet.iter_rows(), start=1):
            texts = ["" if cell.data_type == "e" else _shown(cell.value, cell.number_format or "") for cell in row]
            width = max(width, len(texts))
            yield number, texts and texts + [""] * (width - len(texts))

    book = openpyxl.load_workbook(io.BytesIO(path.read_bytes()), read_only=True, data_only=True)
    return {sheet.title: cells(sheet) for sheet in book.worksheets}


def _shown(value: Any, number_format: str) -> str:
    if value is None or isinstance(value, bool):
        return "" if value is None else str(value).upper()
    if isinstance(value, datetime) and value.time() == time():
        value = value.date()
    if isinstance(value, date | time):
        return value.isoformat()
    if not isinstance(value, int | float):
        return str(value)
    # A spreadsheet shows 15 digits, which hides the noise in 0.1 + 0.2.
    number = Decimal(f"{value:.15g}")
    if not (shape := _FIXED_POINT.fullmatch(number_format)):
        return f"{number:f}"
    places = len(shape["decimals"] or "")
    rounded = (number * (100 if shape["percent"] else 1)).scaleb(places).to_integral(ROUND_HALF_UP).scaleb(-places)
    width = len(shape["whole"]) + (places and places + 1) + (rounded < 0)
    return f"{rounded:0{width}{',' if shape['grouped'] else ''}.{places}f}{shape['percent'] or ''}"
