"""Read JSON objects from text: one a line, spread over several lines, or in one array."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from verigrad.envs.formats import limits
from verigrad.envs.formats.grid import HeaderScore, Rows
from verigrad.envs.formats.limits import Allowance
from verigrad.util.errors import InputError

# Of one object, which may be a whole file that wraps its rows.
MAX_CHARACTERS = 2**28
_CHUNK = 2**20
# Files joined with `cat` keep their byte-order marks, and old Windows tools end a file with Ctrl-Z.
_BETWEEN_ROWS = re.compile(r"[\s,\ufeff\x1a]*")
_SURROGATE = re.compile(r"\\u[dD]")


class WrittenNumber(float):
    """A number whose text is kept, so that the answer 1.50 does not become 1.5."""

    __slots__ = ("_text",)

    def __init__(self, text: str) -> None:
        self._text = text

    def __str__(self) -> str:
        return self._text


# A row's number, the row, and whether its text is too short and has too few brackets to be past any limit.
_Object = tuple[int, dict[str, Any], bool]


def json_rows(file: TextIO, name: str, score: HeaderScore, allowance: Allowance) -> Rows:
    """Each row with its line, or with its place in the one object that holds them all."""
    _check_counts(file, name, allowance)
    for number, row, is_small in _unwrapped(_objects(file, name), name, score, allowance):
        if not is_small or len(row) > limits.MAX_COLUMNS:
            limits.check_cells(list(row.values()), f"{name}:{number}")
        yield number, row


def _check_counts(file: TextIO, name: str, allowance: Allowance) -> None:
    """Refuse too many rows or values before any is kept."""
    # No JSON value holds this text, so it stands between two rows.
    limits.check_row_count(limits.count_in(file, "}\n{", until=limits.MAX_ROWS)[0] + 1, name)
    objects, lists, commas = limits.count_in(file, "{", "[", ",", until=allowance.values_left + 1)
    allowance.spend(name, values=objects + lists + commas)
    if objects > limits.MAX_ROWS and next(itertools.islice(_objects(file, name), limits.MAX_ROWS, None), None):
        limits.check_row_count(objects, name)
    file.seek(0)


def _unwrapped(objects: Iterator[_Object], name: str, score: HeaderScore, allowance: Allowance) -> Iterator[_Object]:
    """A file may be one object that holds its rows, in a list or by their ids. Those are numbered from 1."""
    top = list(itertools.islice(objects, 2))
    if len(top) != 1:
        return itertools.chain(top, objects)
    whole = top[0][1]
    if not score(list(whole)) and _holds_rows(list(whole.values())) and all(score(list(row)) for row in whole.values()):
        return ((number, {"id": key} | row, False) for number, (key, row) in enumerate(whole.items(), start=1))
    # A list with a known name is a part of this one row, as its options or its messages are.
    lists = {key: value for key, value in whole.items() if _holds_rows(value) and not score([key])}
    lists = {key: value for key, value in lists.items() if score(list(value[0])) >= score(list(whole))}
    # Each of a conversation's tools has a `type`, which is also a name for a task's category.
    lists.pop("tools", None)
    if len(lists) > 1:
        raise InputError(f"{name}: holds several lists of rows ({', '.join(lists)}). Put each in its own file.")
    if not lists:
        return iter(top)
    rows = lists.popitem()[1]
    limits.check_row_count(len(rows), name)
    # What stands beside the list, such as an instruction, holds for each row.
    shared = {key: value for key, value in whole.items() if isinstance(value, str) and score([key]) and key != "id"}
    allowance.spend(name, text=len(rows) * sum(map(limits.memory_of, shared.values())))
    return ((number, shared | row, False) for number, row in enumerate(rows, start=1))


def _holds_rows(value: Any) -> bool:
    return bool(value) and isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _objects(file: TextIO, name: str) -> Iterator[_Object]:
    """Each object with its line. Only a piece of the file is in memory at a time."""
    decoder = json.JSONDecoder(parse_float=WrittenNumber, parse_constant=lambda word: None)
    text, line, counted_to, position, in_array = "", 1, 0, 0, False

    def read_more() -> bool:
        nonlocal text, counted_to, position
        held = len(text) - position
        if held >= MAX_CHARACTERS:
            raise InputError(f"{name}:{line}: one JSON object is over {MAX_CHARACTERS >> 20} MiB. Use JSON Lines.")
        if more := file.read(min(max(_CHUNK, held), MAX_CHARACTERS - held)):
            text, counted_to, position = text[position:] + more, 0, 0
        return bool(more)

    while gap := _BETWEEN_ROWS.match(text, position):
        position = gap.end()
        line, counted_to = line + text.count("\n", counted_to, position), position
        if position == len(text):
            if read_more():
                continue
            if in_array:
                raise InputError(f"{name}:{line}: the file ends before its closing ']'.")
            return
        if text[position] == ("]" if in_array else "["):
            in_array, position = not in_array, position + 1
            continue
        try:
            row, end = decoder.raw_decode(text, position)
            if _SURROGATE.search(text, position, end):
                json.dumps(row, ensure_ascii=False).encode()
        except json.JSONDecodeError as error:
            may_go_on = error.msg.startswith("Unterminated") or "\n" not in text[error.pos :]
            if may_go_on and read_more():
                continue
            at = line + text.count("\n", position, error.pos)
            raise InputError(f"{name}:{at}: is not valid JSON: {error.msg} (column {error.colno}).") from error
        except UnicodeEncodeError as error:
            raise InputError(f"{name}:{line}: the row holds half of a character, as a text cut short can.") from error
        except RecursionError as error:
            raise InputError(f"{name}:{line}: {limits.TOO_DEEP}") from error
        except ValueError as error:
            raise InputError(f"{name}:{line}: the row holds too long a number.") from error
        if not isinstance(row, dict):
            raise InputError(f"{name}:{line}: expected a JSON object.")
        is_small = end - position <= 2 * limits.MAX_DEPTH or (
            end - position <= limits.SHORT_TEXT
            and text.count("[", position, end) + text.count("{", position, end) <= limits.MAX_DEPTH
        )
        yield line, row, is_small
        position = end
