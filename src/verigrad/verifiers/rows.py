"""A task together with the row of the user's file that it was read from."""

import functools
import json
import re
from collections.abc import Mapping
from typing import Any


@functools.lru_cache(maxsize=4096)
def plain_name(column: str) -> str:
    """`Correct Answer` and `correctAnswer` are both `correct_answer`."""
    return re.sub(r"[\W_]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", column).casefold()).strip("_")


def with_columns(task: Mapping[str, Any]) -> dict[str, Any]:
    """A task as verifiers see it: with its row's other columns, under their own names and their plain ones."""
    row = json.loads(task.get("row") or "{}")
    messages = {"messages": json.loads(task["messages"])} if task.get("messages") else {}
    own = {key: value for key, value in task.items() if key not in ("row", "messages", "source", "round", "group")}
    return {**row, **{plain_name(key): value for key, value in row.items()}, **own, **messages}
