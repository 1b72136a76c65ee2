"""Read JSON objects from text: one a line, spread over several lines, or in one array."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from verigrad.errors import InputError

# Of one object, which may be a whole file that wraps its rows.
MAX_CHARACTERS = 2**28
_CHUNK = 2**20
# Files joined with `cat` keep their byte-order marks, and old Windows tools end a file with Ctrl-Z.
_BETWEEN_ROWS = re.compile(r"[\s,\ufeff\x1a]*")
_SURROGATE = re.compile(r"\\u[dD]")


class _Written(float):
    """A number whose text is kept, so that the answer 1.50 does not become 1.5."""

    __slots__ = ("_text",)

    def __init__(self, text: str) -> None:
        self._text = text

    def __str__(self) -> str:
        return self._text


def json_rows(file: TextIO, name: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each object with its line. Only a piece of the file is in memory at a time."""
    decoder = json.JSONDecoder(parse_float=_Written, parse_constant=lambda word: None)
    text, line, counted_to, position, in_array = "", 1, 0, 0, False

    def read_more() -> bool:
        nonlocal text, counted_to, position
        if len(text) - position > MAX_CHARACTERS:
            raise InputError(f"{name}:{line}: one JSON object is over {MAX_CHARACTERS >> 20} MiB. Use JSON Lines.")
        if more := file.read(max(_CHUNK, len(text) - position)):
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
            position = end
        except json.JSONDecodeError as error:
            may_go_on = error.msg.startswith("Unterminated") or "\n" not in text[error.pos :]
            if may_go_on and read_more():
                continue
            at = line + text.count("\n", position, error.pos)
            raise InputError(f"{name}:{at}: is not valid JSON: {error.msg} (column {error.colno}).") from error
        except UnicodeEncodeError as error:
            raise InputError(f"{name}:{line}: the row holds half of a character, as a text cut short can.") from error
        except (RecursionError, ValueError) as error:
            raise InputError(f"{name}:{line}: the row is nested too deeply, or holds too long a number.") from error
        if not isinstance(row, dict):
            raise InputError(f"{name}:{line}: expected a JSON object.")
        yield line, row
