"""Excel workbooks. A number becomes the text that the sheet shows, and a date is written as in ISO 8601."""

import io
import itertools
import re
from collections.abc import Iterator
from datetime import date, datetime, time
from decimal import ROUND_HALF_UP, Decimal
from pathlib import Path
from typing import Any

from verigrad.envs.formats.grid import HEADER_SEARCH, HeaderScore, NumberedCells, grid_rows
from verigrad.envs.formats.limits import (
    MAX_BYTES,
    MAX_COLUMNS,
    MAX_ROWS,
    SHORT_TEXT,
    TOO_MANY_COLUMNS,
    Allowance,
    check_cells,
    memory_of,
)
from verigrad.envs.formats.workbook_scan import is_ordinary
from verigrad.util.errors import InputError, suggest

_FIXED_POINT = re.compile(r"(?P<grouped>#,##)?(?P<whole>0+)(?:\.(?P<decimals>0+))?(?P<percent>%)?(?:_.|\\? )*(?:;.*)?")
_ESCAPED_CONTROL = re.compile(r"_x(00[01][0-9A-Fa-f])_")


def workbook_rows(
    path: Path, name: str, score: HeaderScore, sheet: str | None, allowance: Allowance
) -> Iterator[tuple[int, dict[str, Any]]]:
    try:
        sheets = _quick_sheets(path) if is_ordinary(path, name, allowance) else _exact_sheets(path, name)
        sheets = {title: _within_limits(rows, name, allowance) for title, rows in sheets.items()}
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
        yield from grid_rows(sheets[sheet or next(iter(fitting or sheets))], name, score, allowance, is_sheet=True)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{name}: is not a readable xlsx workbook: {error}") from error


def _within_limits(rows: Iterator[NumberedCells], name: str, allowance: Allowance) -> Iterator[NumberedCells]:
    total = 0
    for number, cells in rows:
        length = sum(map(memory_of, cells))
        total += length
        if length > SHORT_TEXT:
            check_cells(cells, f"{name}:{number}")
        if total > MAX_BYTES:
            allowance.check(f"{name}:{number}", text=total)
        allowance.spend(name, number, text=length)
        yield number, cells


def _quick_sheets(path: Path) -> dict[str, Iterator[NumberedCells]]:
    from python_calamine import CalamineWorkbook

    with path.open("rb") as file:
        book = CalamineWorkbook.from_filelike(file)

    def cells(title: str) -> Iterator[NumberedCells]:
        if (sheet := book.get_sheet_by_name(title)).height:
            for number, row in enumerate(sheet.iter_rows(), start=1):
                yield number, [value if isinstance(value, str) else _shown(value, "") for value in row]

    return {title: cells(title) for title in book.sheet_names}


def _exact_sheets(path: Path, name: str) -> dict[str, Iterator[NumberedCells]]:
    """Slower, but it sees number formats, holds a shared text once, and takes nothing for the gaps between rows."""
    import openpyxl
    from openpyxl.cell.read_only import ReadOnlyCell

    # A sheet's own `iter_rows` would give every empty row up to the farthest cell.
    from openpyxl.worksheet._reader import WorkSheetParser

    def cells(sheet: Any) -> Iterator[NumberedCells]:
        dates = {"epoch": book.epoch, "date_formats": book._date_formats, "timedelta_formats": book._timedelta_formats}
        with sheet._get_source() as source:
            for number, row in WorkSheetParser(source, sheet._shared_strings, data_only=True, **dates).parse():
                filled = (ReadOnlyCell(sheet, **cell) for cell in row if cell["data_type"] != "e")
                texts = {cell.column: _shown(cell.value, cell.number_format or "") for cell in filled}
                width = max((column for column, text in texts.items() if text and not text.isspace()), default=0)
                if not width:
                    continue
                if width > MAX_COLUMNS:
                    raise InputError(f"{name}:{number}: {TOO_MANY_COLUMNS}")
                if number > MAX_ROWS:
                    raise InputError(f"{name}:{number}: the row is past the limit of {MAX_ROWS:,} rows.")
                yield number, [texts.get(column, "") for column in range(1, width + 1)]

    book = openpyxl.load_workbook(io.BytesIO(path.read_bytes()), read_only=True, data_only=True, keep_links=False)
    return {sheet.title: cells(sheet) for sheet in book.worksheets}


def _shown(value: Any, number_format: str) -> str:
    if isinstance(value, str):
        return _ESCAPED_CONTROL.sub(lambda found: chr(int(found[1], 16)), value)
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
