"""The arguments that TRL would give a reward function."""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from verigrad.envs.rewards.protocol import AS_ASKED, AS_WRITTEN, Calling
from verigrad.problems.verifiers.cells import python_literal, row_of, with_columns
from verigrad.problems.verifiers.verdict import Answer

# Published functions ask for the answer by these names, whatever a file calls it.
ANSWER_NAMES = ("answer", "solution", "ground_truth")
OF_THE_TRAINER = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")
# Without leading zeros, so that 007 stays text.
_NUMBER = re.compile(r"-?(?:0|[1-9]\d{0,17})(?:\.\d+)?")


class Column(list[Any]):
    """A list that notes whether it was used."""

    is_read = False

    def __iter__(self) -> Iterator[Any]:
        self.is_read = True
        return super().__iter__()

    def __getitem__(self, index: Any) -> Any:
        self.is_read = True
        return super().__getitem__(index)


def columns_of(task: Mapping[str, Any], calling: Calling) -> dict[str, Any]:
    """The columns that a function is given. A row's own cells come before what was understood of them."""
    whole = with_columns(task)
    written = whole.pop(AS_WRITTEN, None)
    whole.pop(AS_ASKED, None)
    row = row_of(task)
    reference = task.get("answer") if written is None else written
    columns = {**dict.fromkeys(calling.columns), **dict.fromkeys(ANSWER_NAMES, reference), **whole, **row}
    if calling.final_answer:
        columns |= dict.fromkeys(answer_columns(task), task.get("answer"))
    if calling.typed_cells:
        columns |= {name: typed(columns[name]) for name in {*row, *ANSWER_NAMES}}
    return {name: value for name, value in columns.items() if name not in ("prompt", "completion")}


def answer_columns(task: Mapping[str, Any]) -> set[str]:
    """The names under which a function gets the task's answer."""
    row = row_of(task)
    written = task.get(AS_WRITTEN)
    own = {name for name, value in row.items() if written is not None and value == written}
    return own | (set(ANSWER_NAMES) - row.keys())


def typed(cell: Any) -> Any:
    """The list, mapping or number that a table's cell spells, or else the cell."""
    if isinstance(cell, str) and (cell.startswith(("[", "{")) or _NUMBER.fullmatch(cell)):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(cell)
        # pandas writes a list as Python would.
        return python_literal(cell)
    return cell


def trl_arguments(task: Mapping[str, Any], answers: Sequence[Answer], calling: Calling, rounds: int) -> dict[str, Any]:
    messages = task.get(AS_ASKED) or [{"role": "user", "content": task.get("question")}]
    prompt: Any = next(turn["content"] for turn in reversed(messages) if turn["role"] == "user")
    completions: list[Any] = [answer.text for answer in answers]
    if calling.as_messages:
        prompt = [dict(turn) for turn in messages]
        completions = [[{"role": "assistant", "content": text}] for text in completions]
    return {
        **{name: Column([value] * len(answers)) for name, value in columns_of(task, calling).items()},
        "prompts": Column([prompt] * len(answers)),
        "completions": completions,
        "completion_ids": [list(answer.ids) for answer in answers],
        "trainer_state": SimpleNamespace(global_step=max(0, task.get("round", 0) - 1), max_steps=rounds),
        "log_extra": _ignore,
        "log_metric": _ignore,
    }


def _ignore(*given: object, **named: object) -> None:
    pass
