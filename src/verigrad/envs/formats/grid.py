"""Turn the cells of a table into rows: find the header under any title, and skip what is blank."""

import itertools
import logging
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from verigrad.envs.formats.limits import Allowance
from verigrad.util.errors import InputError

logger = logging.getLogger(__name__)

# How many of a row's cells are names that the caller looks for. Zero means that it cannot be the header.
HeaderScore = Callable[[Sequence[str]], int]
NumberedCells = tuple[int, list[str]]
# Each row's number, and its cells by column.
Rows = Iterator[tuple[int, dict[str, Any]]]

HEADER_SEARCH = 50
# No column is named by a number, a question or a sentence.
_DATA = re.compile(r"^-?\d+(?:[.,]\d+)?$|[?\uff1f]$|(?:\S+ ){5}")


def header_rank(cells: Sequence[str], score: HeaderScore) -> tuple[int, int]:
    """How well a row does as the header. If none has a known name, the fullest wins, for the error to list."""
    known = score(cells)
    return known, 0 if known else _filled(cells)


def _filled(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _header_among(rows: Sequence[Sequence[str]], score: HeaderScore) -> int:
    """The first row with a known name, unless it is a title: narrower than a later row that has more."""
    at = 0
    for index, cells in enumerate(rows):
        may_replace = not score(rows[at]) or _filled(cells) > _filled(rows[at])
        if may_replace and header_rank(cells, score) > header_rank(rows[at], score):
            at = index
    return at


def _has_no_header(rows: Sequence[Sequence[str]], at: int, score: HeaderScore) -> bool:
    """Whether the best of the rows holds data, or the caller looks for columns by their numbers."""
    cells = [cell.strip() for cell in rows[at]]
    if score(cells) > 1:
        return False
    # One name alone may be a cell that happens to say "text".
    if score(cells) and (at == 0 or _filled(cells) > max(map(_filled, rows[:at]))):
        return False
    return bool(score(_numbered(len(cells)))) or any(_DATA.search(cell) for cell in cells)


def _numbered(count: int) -> list[str]:
    return [f"column_{number}" for number in range(1, count + 1)]


def grid_rows(
    grid: Iterable[NumberedCells], name: str, score: HeaderScore, allowance: Allowance, *, is_sheet: bool = False
) -> Rows:
    """Each row under the header. In a sheet, cells to the right of the header are columns without a name."""
    filled = ((number, cells) for number, cells in grid if "".join(cells).strip(" \t\n\u00a0\x1a"))
    if not (top := list(itertools.islice(filled, HEADER_SEARCH))):
        return
    at = _header_among([cells for _, cells in top], score)
    if _has_no_header([cells for _, cells in top], at, score):
        top.insert(0, (0, _numbered(max(len(cells) for _, cells in top))))
        at = 0
    number, header = top[at]
    if any(1 < _filled(cells) >= _filled(header) for _, cells in top[:at]):
        logger.warning("%s:%d: is taken as the header, so the rows above it are not read.", name, number)
    names = [cell.strip(" \t\ufeff") for cell in header]
    for column, count in Counter(filter(None, names)).items():
        if count > 1:
            raise InputError(f"{name}:{number}: the header names '{column}' twice.")
    unnamed = [index for index, column in enumerate(names) if not column]

    for number, cells in itertools.chain(top[at + 1 :], filled):
        allowance.spend(name, number, values=max(len(cells), len(names)))
        beyond = {}
        if len(cells) != len(names):
            if is_sheet:
                beyond = _without_names(cells, range(len(names), len(cells)))
            elif "".join(cells[len(names) :]).strip():
                raise InputError(
                    f"{name}:{number}: the row has {len(cells)} cells, and the header {len(names)}. "
                    "Put double quotes around a cell that holds the separator."
                )
            cells = (cells + [""] * len(names))[: len(names)]
        # Files that were joined repeat their header.
        if cells[-1] == header[-1] and [cell.strip(" \t\ufeff") for cell in cells] == names:
            continue
        row = dict(zip(names, cells, strict=True))
        if unnamed:
            del row[""]
            # A first column without a name is the row numbers that pandas and R write.
            row |= _without_names(cells, filter(None, unnamed))
        row |= beyond
        yield number, row


def _without_names(cells: Sequence[str], indices: Iterable[int]) -> dict[str, str]:
    return {f"column_{index + 1}": cells[index] for index in indices if cells[index].strip()}
