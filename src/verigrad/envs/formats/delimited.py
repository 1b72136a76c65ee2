"""CSV and its kin. Every cell stays text."""

import contextlib
import csv
import functools
import itertools
import logging
from collections import Counter
from collections.abc import Iterator
from typing import Any, TextIO

from verigrad.envs.formats.grid import HEADER_SEARCH, HeaderScore, NumberedCells, grid_rows, header_rank
from verigrad.envs.formats.limits import (
    CELL_TOO_LARGE,
    MAX_CELL,
    MAX_COLUMNS,
    MAX_ROWS,
    SHORT_TEXT,
    TOO_MANY_ROWS,
    Allowance,
    check_cells,
    count_in,
)
from verigrad.util.errors import InputError

logger = logging.getLogger(__name__)

MAX_LINE = 2**25
_SEPARATORS = ",\t;|"


def delimited_rows(
    file: TextIO, name: str, score: HeaderScore, allowance: Allowance
) -> Iterator[tuple[int, dict[str, Any]]]:
    csv.field_size_limit(max(MAX_CELL, csv.field_size_limit()))
    top = [line for line in (file.readline(2**16) for _ in range(4 * HEADER_SEARCH)) if line.strip()]

    def rank(separator: str) -> tuple[int, int]:
        rows = (next(csv.reader([line], delimiter=separator, skipinitialspace=True)) for line in top[:HEADER_SEARCH])
        best = max(rows, key=lambda cells: header_rank(cells, score), default=[])
        return score(best), len(best)

    separator = max(_SEPARATORS, key=rank)
    if count_in(file, "\n", until=MAX_ROWS)[0] >= MAX_ROWS:
        _check_row_count(file, name, separator, score, allowance)
    # Many programs that write tabs never quote, and then a quotation mark is only text.
    quoted = separator != "\t" or _quotes_pair_up(file, name)
    return grid_rows(_cells(file, name, separator, quoted=quoted), name, score, allowance)


def _check_row_count(file: TextIO, name: str, separator: str, score: HeaderScore, allowance: Allowance) -> None:
    """Count the rows without keeping them. A fault is left for the real reading to name."""
    reader = csv.reader(_lines(file, name), delimiter=separator, skipinitialspace=True)
    by_filling: Counter[bool] = Counter()
    with contextlib.suppress(csv.Error):
        by_filling.update(map(any, itertools.islice(reader, 2 * (MAX_ROWS + HEADER_SEARCH))))
    if by_filling[False] > MAX_ROWS:
        raise InputError(f"{name}: has more than the limit of {MAX_ROWS:,} blank rows.")
    if by_filling[True] > MAX_ROWS:
        top = list(itertools.islice(_cells(file, name, separator, quoted=separator != "\t"), 2 * HEADER_SEARCH))
        first, _ = next(grid_rows(top, name, score, allowance), (0, {}))
        if by_filling[True] - sum(any(cells) for number, cells in top if number < first) > MAX_ROWS:
            raise InputError(f"{name}: {TOO_MANY_ROWS}")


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
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(_lines(file, name), delimiter=separator, quoting=quoting, skipinitialspace=True, strict=True)
    while True:
        number = reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if "field limit" in str(error):
                raise InputError(f"{name}:{number}: {CELL_TOO_LARGE} Is a quote open?") from error
            raise InputError(
                f"{name}:{number}: a quoted cell is not closed, or has text after its closing quote. "
                'Inside such a cell, write " as "".'
            ) from error
        if len(cells) > MAX_COLUMNS or len("".join(cells)) > SHORT_TEXT:
            check_cells(cells, f"{name}:{number}")
        yield number, cells


def _lines(file: TextIO, name: str) -> Iterator[str]:
    file.seek(0)
    for number, line in enumerate(iter(functools.partial(file.readline, MAX_LINE + 1), ""), start=1):
        if len(line) > MAX_LINE:
            limits = f"the limit of {MAX_LINE >> 20} MiB, and a cell may have {MAX_CELL >> 20} MiB"
            raise InputError(f"{name}:{number}: the line is over {limits}.")
        yield line
