"""Read JSON objects from text: one a line, spread over several lines, or in one array."""

import json
import re
from collections.abc import Iterator
from typing import Any

from verigrad.errors import InputError

# Files joined with `cat` keep their byte-order marks, and old Windows tools end a file with Ctrl-Z.
_BETWEEN_ROWS = re.compile(r"[\s,\ufeff\x1a]*")
_INVISIBLE = " \t\u00a0\u200b\ufeff"


def json_rows(text: str, name: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each object with its line. Keys are put in lower case, and decimals stay as they were written."""
    decoder = json.JSONDecoder(parse_float=str)
    line, counted_to, position, in_array = 1, 0, 0, False
    while gap := _BETWEEN_ROWS.match(text, position):
        position = gap.end()
        line, counted_to = line + text.count("\n", counted_to, position), position
        if position == len(text):
            if in_array:
                raise InputError(f"{name}:{line}: the file ends before its closing ']'.")
            return
        if text[position] == ("]" if in_array else "["):
            in_array, position = not in_array, position + 1
            continue
        try:
            row, position = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            raise InputError(
                f"{name}:{error.lineno}: is not valid JSON: {error.msg} (column {error.colno})."
            ) from error
        except (RecursionError, ValueError) as error:
            raise InputError(f"{name}:{line}: the row is nested too deeply, or holds too long a number.") from error
        if not isinstance(row, dict):
            raise InputError(f"{name}:{line}: expected a JSON object.")
        yield line, {key.strip(_INVISIBLE).lower(): value for key, value in row.items()}
