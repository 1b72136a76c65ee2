"""A task together with the row of the user's file that it was read from."""

import ast
import contextlib
import functools
import json
import re
import unicodedata
from collections.abc import Mapping
from typing import Any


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
        # pandas writes a list as Python would. Only literals are read, and nothing is run.
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return ast.literal_eval(value) if value.startswith(("['", '["', "[{'")) else value
    return value


def with_columns(task: Mapping[str, Any]) -> dict[str, Any]:
    """A task as verifiers see it: with its row's other columns, under their own names and their plain ones."""
    row = json.loads(task.get("row") or "{}")
    messages = {"messages": json.loads(task["messages"])} if task.get("messages") else {}
    own = {key: value for key, value in task.items() if key not in ("row", "messages", "source", "round", "group")}
    return {**row, **{plain_name(key): value for key, value in row.items()}, **own, **messages}
