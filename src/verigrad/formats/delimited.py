"""CSV and its kin. Every cell stays text."""

import csv
import logging
from collections.abc import Iterator
from typing import Any, TextIO

from verigrad.errors import InputError
from verigrad.formats.grid import HEADER_SEARCH, HeaderScore, NumberedCells, grid_rows, header_rank

logger = logging.getLogger(__name__)

MAX_CELL = 2**22
_SEPARATORS = ",\t;|"


def delimited_rows(file: TextIO, name: str, score: HeaderScore) -> Iterator[tuple[int, dict[str, Any]]]:
    csv.field_size_limit(max(MAX_CELL, csv.field_size_limit()))
    top = [line for line in (file.readline(2**16) for _ in range(4 * HEADER_SEARCH)) if line.strip()]

    def rank(separator: str) -> tuple[int, int]:
        rows = (next(csv.reader([line], delimiter=separator, skipinitialspace=True)) for line in top[:HEADER_SEARCH])
        best = max(rows, key=lambda cells: header_rank(cells, score), default=[])
        return score(best), len(best)

    separator = max(_SEPARATORS, key=rank)
    # Many programs that write tabs never quote, and then a quotation mark is only text.
    quoted = separator != "\t" or _quotes_pair_up(file, name)
    return grid_rows(_cells(file, name, separator, quoted=quoted), name, score)


def _quotes_pair_up(file: TextIO, name: str) -> bool:
    try:
        rows = _cells(file, name, "\t", quoted=True)
        doubtful = [number for number, cells in rows if any("\n" in cell and "\t" in cell for cell in cells)]
    except InputError:
        return False
    if doubtful:
        logger.warning("%s:%d: a quoted cell runs over lines with tabs. Is its quote a stray one?", name, doubtful[0])
    return True


def _cells(file: TextIO, name: str, separator: str, *, quoted: bool) -> Iterator[NumberedCells]:
    file.seek(0)
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(file, delimiter=separator, quoting=quoting, skipinitialspace=True, strict=True)
    while True:
        number = reader.line_num + 1
        try:
            yield number, next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if "field limit" in str(error):
                raise InputError(f"{name}:{number}: a cell is over {MAX_CELL >> 20} MiB. Is a quote open?") from error
            raise InputError(
                f"{name}:{number}: a quoted cell is not closed, or has text after its closing quote. "
                'Inside such a cell, write " as "".'
            ) from error
