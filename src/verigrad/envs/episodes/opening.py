"""What a task keeps of how its episode opened when it was drawn, so that every episode of it can open alike."""

import json
from typing import Any, NamedTuple

from verigrad.problems.verifiers.cells import row_of
from verigrad.types import Task
from verigrad.util.hashing import derive_seed

# Its key in a task's `row`.
_KEY = "environment_opening"
# Every library takes a seed below this.
SEEDS = 2**31


class Opening(NamedTuple):
    # What the text environment was given, if it takes a level, and a hash of its first observation.
    level: int | None = None
    observation: str | None = None
    # What `episodes.environment` was given beside the row's columns, and a hash of the text that it returned.
    given: dict[str, Any] | None = None
    appended: str | None = None
    # What its file knows its row by. The question no longer tells, as `reset` may add to it or rows may share it.
    row_key: int | None = None


def opening_of(task: Task) -> Opening:
    return Opening(**row_of(task).get(_KEY, {}))


def with_opening(task: Task, **known: Any) -> Task:
    row = row_of(task)
    return task | {"row": json.dumps(row | {_KEY: row.get(_KEY, {}) | known})}


def with_row_key(row: dict[str, Any], key: int) -> dict[str, Any]:
    return row | {_KEY: {"row_key": key}}


def seed_of(task: Task) -> int:
    seed = task.get("environment_seed")
    return derive_seed("environment", task["id"]) % SEEDS if seed is None else int(seed)


def beside_columns(task: Task) -> dict[str, Any]:
    """What `reset` needs that the row of a task, as its source made it, does not hold."""
    columns = columns_of(task)
    if "prompt" in columns:
        return {}
    prompt = json.loads(task.get("messages") or "null") or [{"role": "user", "content": task["question"]}]
    # A built-in family's task has no row.
    own = {} if columns else {name: task[name] for name in ("question", "answer") if task.get(name)}
    return {"prompt": prompt, **own}


def reset_arguments(task: Task) -> dict[str, Any]:
    """The keywords for the `reset` of `episodes.environment`."""
    given = opening_of(task).given
    return columns_of(task) | (beside_columns(task) if given is None else given)


def columns_of(task: Task) -> dict[str, Any]:
    return {name: cell for name, cell in row_of(task).items() if name != _KEY}
