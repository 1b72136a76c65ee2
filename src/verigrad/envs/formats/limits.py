"""How much a file may hold, in any format."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, TextIO

from verigrad.util.errors import InputError

MAX_BYTES = 2**32
MAX_ROWS = 5_000_000
MAX_COLUMNS = 2**14
MAX_CELL = 2**22
MAX_DEPTH = 100
# A character takes at most 4 bytes, so text up to this length needs no measuring.
SHORT_TEXT = MAX_CELL // 4
# What an item of a list adds to its cell's size: a digit and a comma, as in the shortest JSON.
ITEM_BYTES = 2

CELL_TOO_LARGE = f"a cell is over the limit of {MAX_CELL >> 20} MiB."
TOO_DEEP = f"the row is nested too deeply: the limit is {MAX_DEPTH} levels."


class Allowance:
    """What a source's files may expand to: far more than real files of their size hold.

    `text` is in bytes of memory. `repeated` is the same, but counts a text that rows share once for each of them.
    """

    def __init__(self, paths: Iterable[Path]) -> None:
        size = sum(map(checked_size, paths))
        self._max_text = self.text_left = max(2**28, 1000 * size)
        self._max_repeated = self._repeated_left = max(2**28, 10_000 * size)
        self._max_values = self.values_left = max(10_000_000, 20 * size)
        self._max_rows = self.rows_left = max(500_000, 2 * size)

    def check(self, place: str, *, text: float = 0, repeated: float = 0, values: float = 0, rows: int = 0) -> None:
        """Refuse a file that holds this much, if it is too much."""
        if max(text, repeated) > MAX_BYTES:
            raise InputError(
                f"{place}: expands to more than the limit of {MAX_BYTES >> 30} GiB. Split it into several."
            )
        if text > self.text_left:
            limit = f"{self._max_text >> 20:,} MiB"
        elif repeated > self._repeated_left:
            limit = f"{self._max_repeated >> 20:,} MiB"
        elif values > self.values_left:
            limit = f"{self._max_values:,} values"
        elif rows > self.rows_left:
            limit = f"{self._max_rows:,} rows"
        else:
            return
        raise InputError(
            f"{place}: expands to more than the limit of {limit} for a source of its size. "
            "If it is meant to, save it as JSON Lines without compression."
        )

    def spend(self, name: str, number: int | None = None, *, text: int = 0, repeated: int = 0, values: int = 0) -> None:
        """Check and count what a file holds, or its row with this number."""
        if text or repeated or values > self.values_left:
            self.check(name if number is None else f"{name}:{number}", text=text, repeated=repeated, values=values)
        self.text_left -= text
        self._repeated_left -= repeated
        self.values_left -= values


def memory_of(text: str) -> int:
    """The most bytes that a text takes. One emoji makes Python store each of its characters in four."""
    return len(text) if text.isascii() else 4 * len(text)


def checked_size(path: Path, name: str | None = None) -> int:
    """A file's bytes, if they are within the limit."""
    try:
        size = path.stat().st_size
    except OSError as error:
        raise InputError(f"{name or path}: cannot be read: {error.strerror}.") from error
    if size > MAX_BYTES:
        raise InputError(f"{name or path}: is larger than the limit of {MAX_BYTES >> 30} GiB.")
    return size


def check_row_count(count: int, name: str) -> None:
    if count > MAX_ROWS:
        raise InputError(f"{name}: has more than the limit of {MAX_ROWS:,} rows.")


def check_column_count(count: int, place: str) -> None:
    if count > MAX_COLUMNS:
        raise InputError(f"{place}: the row has more than the limit of {MAX_COLUMNS:,} columns.")


def check_cells(cells: Sequence[Any], place: str) -> None:
    """Refuse a row that has too many cells, or one that is too large or nested too deeply."""
    check_column_count(len(cells), place)
    for cell in cells:
        if _size(cell, place, MAX_DEPTH) > MAX_CELL:
            raise InputError(f"{place}: {CELL_TOO_LARGE}")


def _size(value: Any, place: str, levels_left: int) -> int:
    if isinstance(value, str):
        return len(value) if value.isascii() or len(value) > MAX_CELL else len(value.encode(errors="replace"))
    if not isinstance(value, list | dict):
        return 0
    if not levels_left:
        raise InputError(f"{place}: {TOO_DEEP}")
    size = ITEM_BYTES * len(value)
    for item in [*value, *value.values()] if isinstance(value, dict) else value:
        if size > MAX_CELL:
            break
        size += _size(item, place, levels_left - 1)
    return size


def count_in(file: TextIO, *texts: str, until: int) -> list[int]:
    """How often each text is in a file, or in its start once a count reaches `until`. No row is parsed."""
    counts, tail = [0] * len(texts), ""
    file.seek(0)
    while max(counts) < until and (piece := file.read(2**20)):
        window = tail + piece
        for index, text in enumerate(texts):
            counts[index] += window.count(text) - tail.count(text)
        tail = window[-8:]
    file.seek(0)
    return counts
