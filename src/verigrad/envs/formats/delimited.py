"""CSV and its kin. Every cell stays text."""

import contextlib
import csv
import functools
import itertools
import logging
from collections import Counter
from collections.abc import Iterator
from typing import Any, TextIO

from verigrad.envs.formats import limits
from verigrad.envs.formats.grid import HEADER_SEARCH, HeaderScore, NumberedCells, Rows, grid_rows, header_rank
from verigrad.envs.formats.limits import Allowance
from verigrad.util.errors import InputError

logger = logging.getLogger(__name__)

MAX_LINE = 2**25
_SEPARATORS = ",\t;|"


def delimited_rows(file: TextIO, name: str, score: HeaderScore, allowance: Allowance) -> Rows:
    csv.field_size_limit(max(limits.MAX_CELL, csv.field_size_limit()))
    top = [line for line in (file.readline(2**16) for _ in range(4 * HEADER_SEARCH)) if line.strip()]

    def rank(separator: str) -> tuple[int, int]:
        rows = (next(csv.reader([line], delimiter=separator, skipinitialspace=True)) for line in top[:HEADER_SEARCH])
        best = max(rows, key=lambda cells: header_rank(cells, score), default=[])
        return score(best), len(best)

    separator = max(_SEPARATORS, key=rank)
    if limits.count_in(file, "\n", until=limits.MAX_ROWS)[0] >= limits.MAX_ROWS:
        _count_rows(file, name, separator, score, allowance)
    # Many programs that write tabs never quote, and then a quotation mark is only text.
    quoted = separator != "\t" or _quotes_pair_up(file, name)
    return grid_rows(_cells(file, name, separator, quoted=quoted), name, score, allowance)


def _count_rows(file: TextIO, name: str, separator: str, score: HeaderScore, allowance: Allowance) -> None:
    """Count the rows without keeping them. A fault is left for the real reading to name."""
    reader = csv.reader(_lines(file, name), delimiter=separator, skipinitialspace=True)
    by_filling: Counter[bool] = Counter()
    with contextlib.suppress(csv.Error):
        by_filling.update(map(any, itertools.islice(reader, 2 * (limits.MAX_ROWS + HEADER_SEARCH))))
    if by_filling[False] > limits.MAX_ROWS:
        raise InputError(f"{name}: has more than the limit of {limits.MAX_ROWS:,} blank rows.")
    if by_filling[True] > limits.MAX_ROWS:
        top = list(itertools.islice(_cells(file, name, separator, quoted=separator != "\t"), 2 * HEADER_SEARCH))
        first, _ = next(grid_rows(top, name, score, allowance), (0, {}))
        limits.check_row_count(by_filling[True] - sum(any(cells) for number, cells in top if number < first), name)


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
    number = 1
    try:
        for cells in reader:
            if len(cells) > limits.MAX_COLUMNS or len("".join(cells)) > limits.SHORT_TEXT:
                limits.check_cells(cells, f"{name}:{number}")
            yield number, cells
            number = reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise InputError(f"{name}:{number}: {limits.CELL_TOO_LARGE} Is a quote open?") from error
        raise InputError(
            f"{name}:{number}: a quoted cell is not closed, or has text after its closing quote. "
            'Inside such a cell, write " as "".'
        ) from error


def _lines(file: TextIO, name: str) -> Iterator[str]:
    file.seek(0)
    for number, line in enumerate(iter(functools.partial(file.readline, MAX_LINE + 1), ""), start=1):
        if len(line) > MAX_LINE:
            limit = f"the limit of {MAX_LINE >> 20} MiB, and a cell may have {limits.MAX_CELL >> 20} MiB"
            raise InputError(f"{name}:{number}: the line is over {limit}.")
        yield line
