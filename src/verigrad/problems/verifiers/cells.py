"""Read what a cell of the user's file holds, and give verifiers the row that a task came from."""

import ast
import contextlib
import functools
import json
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any


class RowError(ValueError):
    """A fault in one row. The reader adds the file and the place."""


def as_text(value: Any) -> str:
    """A cell as text, with its accents composed. A number stays as it was written, and a list becomes JSON."""
    if isinstance(value, str):
        return unicodedata.normalize("NFC", value.strip())
    if value is None or type(value) is int:
        return "" if value is None else str(value)
    if isinstance(value, bytes):
        return as_text(value.decode(errors="replace"))
    if isinstance(value, bool | list | dict):
        return as_text(json.dumps(value, ensure_ascii=False, default=str))
    # A number that is missing in pandas is NaN, which differs from itself.
    return "" if value != value else str(value)


def structure_in(value: Any) -> Any:
    """The list or the mapping that a table's cell holds as text, or else the value as it is."""
    if not (isinstance(value, str) and value.startswith(("[", '{"', "{'"))):
        return value
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(value, parse_float=str)
    # pandas writes them as Python would.
    return python_literal(value) if value.startswith(("{", "['", '["', "[{'")) else value


def from_cell(value: Any) -> Any:
    """The list that a table's cell holds as text, or else the value as it is."""
    return structure_in(value) if isinstance(value, str) and value.startswith("[") else value


def listed(value: Any) -> list[str]:
    """The texts of a list, also of one that a table's cell holds as JSON. Anything else has none."""
    value = from_cell(value)
    return [as_text(item) for item in value] if isinstance(value, list) else []


def as_passage(value: Any) -> str:
    """A cell as a model is shown it. A list has one item a line."""
    if isinstance(value, list):
        return "\n".join(filter(None, map(as_text, value)))
    return "" if value == {} else as_text(value)


def follow(value: Any, path: Sequence[str]) -> Any:
    """The value in a column, and then under each key inside it."""
    for key in path:
        value = structure_in(value)
        if isinstance(value, list) and key.isdecimal() and int(key) < len(value):
            value = value[int(key)]
        elif isinstance(value, Mapping) and key in value:
            value = value[key]
        else:
            raise RowError(f"the row has no '{'.'.join(path)}'.")
    return value


# Of the punctuation in a literal. Python's parser takes about 1 KB for each value.
_MOST_MARKS = 200_000


@functools.lru_cache(maxsize=4096)
def plain_name(column: str) -> str:
    """A column's name in snake case: `Correct Answer` and `correctAnswer` are both `correct_answer`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", unicodedata.normalize("NFC", column))
    return re.sub(r"[\W_]+", "_", spaced.casefold()).strip("_")


def python_literal(text: str) -> Any:
    """The value that the text spells, or the text itself if it is no literal or too long a one. Nothing is run."""
    if len(text) > _MOST_MARKS and sum(map(text.count, ",:'\"([{+-")) > _MOST_MARKS:
        return text
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return ast.literal_eval(text)
    return text


def row_of(task: Mapping[str, Any]) -> dict[str, Any]:
    """The cells of the row that a task was read from. A generated task has none."""
    return dict(json.loads(task.get("row") or "{}"))


def with_columns(task: Mapping[str, Any]) -> dict[str, Any]:
    """A task as verifiers see it: with its row's other columns, under their own names and their plain ones."""
    row = row_of(task)
    messages = {"messages": json.loads(task["messages"])} if task.get("messages") else {}
    own = {key: value for key, value in task.items() if key not in ("row", "messages", "source", "round", "group")}
    # A file's own column of that name may hold something else, such as the words of a recording.
    if own.get("transcript") is None:
        own.pop("transcript", None)
    return {**row, **{plain_name(key): value for key, value in row.items()}, **own, **messages}
