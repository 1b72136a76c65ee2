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
from xml.etree import ElementTree

from verigrad.envs.formats import limits
from verigrad.envs.formats.grid import HEADER_SEARCH, HeaderScore, NumberedCells, Rows, grid_rows
from verigrad.envs.formats.limits import Allowance
from verigrad.util.errors import InputError, suggest

MAX_UNPACKED_BYTES = 2**31
# Real workbooks have about one XML element for each byte of the file, or fewer.
_ELEMENTS_A_BYTE = 5
_ELEMENTS_OF_ANY = 1_000_000
# XML writes a byte in up to 7, as in `_x000D_`.
_LONGEST_TEXT = 7 * limits.MAX_CELL
_NEVER_OPENED = ("xl/media/", "xl/calcChain")
_STRICT_NAMESPACE = re.compile(rb"http://purl\.oclc\.org/ooxml/(spreadsheetml|officeDocument)/")
_FIXED_POINT = re.compile(r"(?P<grouped>#,##)?(?P<whole>0+)(?:\.(?P<decimals>0+))?(?P<percent>%)?(?:_.|\\? )*(?:;.*)?")
_ESCAPED_CONTROL = re.compile(r"_x(00[01][0-9A-Fa-f])_")


def workbook_rows(path: Path, name: str, score: HeaderScore, sheet: str | None, allowance: Allowance) -> Rows:
    """Each row of `sheet` with its number, or of the one sheet that holds tasks."""
    try:
        _check_archive(path, name, allowance)
        sheets = {title: _within_limits(rows, name, allowance) for title, rows in _sheets(path, name).items()}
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
        length = sum(map(limits.memory_of, cells))
        total += length
        if length > limits.SHORT_TEXT:
            limits.check_cells(cells, f"{name}:{number}")
        if total > limits.MAX_BYTES:
            allowance.check(f"{name}:{number}", text=total)
        allowance.spend(name, number, text=length)
        yield number, cells


def _check_archive(path: Path, name: str, allowance: Allowance) -> None:
    """Refuse a workbook whose XML is too large, before any of it is parsed."""
    max_elements = max(_ELEMENTS_OF_ANY, _ELEMENTS_A_BYTE * path.stat().st_size)
    with zipfile.ZipFile(path) as archive:
        if not any(member.lower().endswith("workbook.xml") for member in archive.namelist()):
            raise InputError(f"{name}: is not a readable xlsx workbook. Save it as .xlsx or CSV, or unpack it.")
        unpacked = sum(member.file_size for member in archive.infolist())
        if unpacked > MAX_UNPACKED_BYTES:
            raise InputError(
                f"{name}: unpacks to more than the limit of {MAX_UNPACKED_BYTES >> 30} GiB. Save it as CSV."
            )
        allowance.check(name, text=unpacked)
        elements = 0
        for member in _xml_members(archive):
            place = f"{name}: {member}"
            rows = 0
            for piece in _pieces(archive, member, place):
                elements += piece.count(b"<") - piece.count(b"</")
                if elements > max_elements:
                    raise InputError(
                        f"{place}: has more than the limit of {max_elements:,} XML elements for a file of its size."
                    )
                if b"<!ENTITY" in piece:
                    raise InputError(f"{place}: defines XML entities, which no spreadsheet writes.")
                rows += piece.count(b"</row>") + piece.count(b":row>")
                # One is the header.
                limits.check_row_count(rows - 1, name)


def _xml_members(archive: zipfile.ZipFile) -> list[str]:
    return [member for member in archive.namelist() if not member.startswith(_NEVER_OPENED)]


def _pieces(archive: zipfile.ZipFile, member: str, place: str) -> Iterator[bytes]:
    """A member's bytes, cut where an element closes."""
    rest = b""
    with archive.open(member) as file:
        while more := file.read(2**22):
            # Without its zero bytes, the markup of UTF-16 is that of UTF-8.
            text = rest + more.replace(b"\0", b"")
            cut = max(text.rfind(b"</"), text.rfind(b"/>") + 2 if b"/>" in text else 0)
            if len(text) - cut > _LONGEST_TEXT:
                raise InputError(f"{place}: {limits.CELL_TOO_LARGE}")
            yield text[:cut]
            rest = text[cut:]
    yield rest


def _sheets(path: Path, name: str) -> dict[str, Iterator[NumberedCells]]:
    """Each sheet's rows that hold anything, by the sheet's title.

    `load_workbook` would refuse a file for a fault in a font or a print setting, as many programs write them, and
    would give every empty row up to the farthest cell. So openpyxl is asked only for the parts that hold cells.
    """
    from openpyxl.reader.excel import ExcelReader
    from openpyxl.styles.numbers import is_date_format, is_timedelta_format
    from openpyxl.worksheet._reader import ROW_TAG, WorkSheetParser

    book = ExcelReader(_in_usual_namespaces(path), keep_links=False)
    book.read_manifest()
    book.read_strings()
    book.read_workbook()
    formats = _number_formats(book.archive)
    dates = {style for style, code in formats.items() if is_date_format(code)}
    durations = {style for style, code in formats.items() if is_timedelta_format(code)}

    def rows(member: str) -> Iterator[NumberedCells]:
        parser = WorkSheetParser(
            None,
            book.shared_strings,
            data_only=True,
            epoch=book.wb.epoch,
            date_formats=dates,
            timedelta_formats=durations,
        )
        with book.archive.open(member) as source:
            for _, element in ElementTree.iterparse(source):
                if element.tag != ROW_TAG:
                    continue
                number, cells = parser.parse_row(element)
                element.clear()
                if texts := _row_texts(cells, formats, name, number):
                    yield number, texts

    return {sheet.name: rows(part.target) for sheet, part in book.parser.find_sheets() if "worksheet" in part.Type}


def _in_usual_namespaces(path: Path) -> io.BytesIO:
    """The workbook. One that Excel saved as Strict Open XML is given the namespaces that openpyxl knows."""
    with zipfile.ZipFile(path) as archive:
        if not _STRICT_NAMESPACE.search(archive.read("_rels/.rels") if "_rels/.rels" in archive.namelist() else b""):
            return io.BytesIO(path.read_bytes())
        copy = io.BytesIO()
        with zipfile.ZipFile(copy, "w") as usual:
            for member in _xml_members(archive):
                xml = _STRICT_NAMESPACE.sub(rb"http://schemas.openxmlformats.org/\1/2006/", archive.read(member))
                usual.writestr(member, xml)
        return copy


def _number_formats(archive: zipfile.ZipFile) -> dict[int, str]:
    """The format code of each cell style, by the style's number."""
    from openpyxl.styles.numbers import BUILTIN_FORMATS

    if "xl/styles.xml" not in archive.namelist():
        return {}
    styles = ElementTree.fromstring(archive.read("xl/styles.xml"))
    codes = {str(number): code for number, code in BUILTIN_FORMATS.items()}
    codes |= {own.get("numFmtId", ""): own.get("formatCode", "") for own in styles.iterfind("{*}numFmts/*")}
    return dict(enumerate(codes.get(style.get("numFmtId", ""), "") for style in styles.iterfind("{*}cellXfs/*")))


def _row_texts(cells: list[dict[str, Any]], formats: dict[int, str], name: str, number: int) -> list[str]:
    """What a row shows, up to its last cell that is not blank. An error such as #N/A counts as blank."""
    sound = (cell for cell in cells if cell["data_type"] != "e")
    texts = {cell["column"]: _shown(cell["value"], formats.get(cell["style_id"], "")) for cell in sound}
    width = max((column for column, text in texts.items() if text and not text.isspace()), default=0)
    limits.check_column_count(width, f"{name}:{number}")
    if width and number > limits.MAX_ROWS:
        raise InputError(f"{name}:{number}: the row is past the limit of {limits.MAX_ROWS:,} rows.")
    return [texts.get(column, "") for column in range(1, width + 1)]


def _shown(value: Any, number_format: str) -> str:
    """A cell's value as text."""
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
