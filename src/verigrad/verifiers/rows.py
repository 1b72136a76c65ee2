"""A task together with the row of the user's file that it was read from."""

import ast
import contextlib
import functools
import json
import re
import unicodedata
from collections.abc import Mapping
from typing import Any

# Of the punctuation in a literal. Python's parser takes about 1 KB for each value.
_MOST_MARKS = 200_000


@functools.lru_cache(maxsize=4096)
def plain_name(column: str) -> str:
    """`Correct Answer` and `correctAnswer` are both `correct_answer`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", unicodedata.normalize("NFC", column))
    return re.sub(r"[\W_]+", "_", spaced.casefold()).strip("_")


def from_cell(value: Any) -> Any:
    """The list that a table's cell holds as text, or else the value as it is."""
    if isinstance(value, str) and value.startswith("["):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value, parse_float=str)
        # pandas writes a list as Python would.
        return python_literal(value) if value.startswith(("['", '["', "[{'")) else value
    return value


def python_literal(text: str) -> Any:
    """The value that the text spells, or the text itself if it is no literal or too long a one. Nothing is run."""
    if len(text) > _MOST_MARKS and sum(map(text.count, ",:'\"([{+-")) > _MOST_MARKS:
        return text
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return ast.literal_eval(text)
    return text


def with_columns(task: Mapping[str, Any]) -> dict[str, Any]:
    """A task as verifiers see it: with its row's other columns, under their own names and their plain ones."""
    row = json.loads(task.get("row") or "{}")
    messages = {"messages": json.loads(task["messages"])} if task.get("messages") else {}
    own = {key: value for key, value in task.items() if key not in ("row", "messages", "source", "round", "group")}
    return {**row, **{plain_name(key): value for key, value in row.items()}, **own, **messages}
