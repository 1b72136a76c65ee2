"""Find which column of a row holds which part of a task."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from verigrad.errors import suggest
from verigrad.verifiers.rows import plain_name

# For each part, its usual names. An earlier rank wins, and two names of one rank are a tie that the user must settle.
_USUAL_NAMES = {
    "question": ("question prompt problem query", "messages", "instruction input task text"),
    "answer": (
        "correct_answer final_answer",
        "answer",
        "ground_truth gold gold_answer expected expected_answer expected_output target reference answer_key",
        "solution",
        "label output response completion",
    ),
    "reasoning_steps": ("reasoning_steps", "steps", "solution", "reasoning", "rationale", "explanation"),
    "id": ("id", "unique_id", "task_id", "problem_id", "question_id", "uuid"),
    "difficulty": ("difficulty", "level"),
    "category": ("category", "subject", "topic", "type"),
    "split": ("split",),
    "choices": ("choices", "options"),
}
_SLOT = re.compile(r"\{([^{}]+)\}")


class RowError(ValueError):
    """The reader adds the file and the place."""


def header_score(mapping: Mapping[str, str], cells: Sequence[str]) -> int:
    """How many of the cells name a part of a task."""
    given = [name for text in mapping.values() for name in (*_SLOT.findall(text), text, text.partition(".")[0])]
    usual = " ".join(rank for ranks in _USUAL_NAMES.values() for rank in ranks).split()
    return len({plain_name(cell) for cell in cells if len(cell) < 200} & {*usual, *map(plain_name, given)})


class Layout:
    """The parts of a task, for rows that have these columns."""

    def __init__(self, columns: tuple[str, ...], mapping: Mapping[str, str]) -> None:
        self._names = {plain_name(column): column for column in columns}
        self.columns = columns
        self._listing = ", ".join(columns)
        if len(self._names) < len(columns):
            raise RowError(f"two columns have the same name, but for case or spacing: {self._listing}.")
        # A column's name, and then the keys inside it.
        self._paths: dict[str, list[str]] = {}
        self._templates: dict[str, str] = {}
        self._slots: dict[str, list[str]] = {}
        for part, given in mapping.items():
            if slots := _SLOT.findall(given):
                self._templates[part] = given
                self._slots |= {slot: self._path_of(slot) for slot in slots}
            else:
                self._paths[part] = self._path_of(given)
        for part in (part for part in _USUAL_NAMES if part not in mapping):
            if column := self._usual_column(part):
                self._paths[part] = [column]
        self._direct = [(part, path[0]) for part, path in self._paths.items() if len(path) == 1]
        self._nested = [(part, path) for part, path in self._paths.items() if len(path) > 1]

    def _path_of(self, given: str) -> list[str]:
        first, *inner = [given] if plain_name(given) in self._names else given.split(".")
        if plain_name(first) not in self._names:
            raise RowError(f"there is no column '{first}'. {suggest(first, self._names.values())}")
        return [self._names[plain_name(first)], *inner]

    def _usual_column(self, part: str) -> str | None:
        taken = self.used
        for rank in _USUAL_NAMES[part]:
            found = [self._names[name] for name in rank.split() if self._names.get(name, "") not in {"", *taken}]
            if len(found) > 1:
                raise RowError(f"both '{found[0]}' and '{found[1]}' could be the {part}. {how_to_map(part, found[0])}")
            if found:
                return found[0]
        return None

    @property
    def used(self) -> set[str]:
        return {path[0] for path in (*self._paths.values(), *self._slots.values()) if len(path) == 1}

    def lack_of(self, part: str) -> str:
        return f"no column is the {part}. The columns are: {self._listing}. {how_to_map(part, 'NAME')}"

    def parts(self, row: Mapping[str, Any]) -> dict[str, Any]:
        found = {part: row[column] for part, column in self._direct}
        for part, path in self._nested:
            found[part] = _follow(row, path)
        for part, template in self._templates.items():
            found[part] = _SLOT.sub(lambda slot: as_text(_follow(row, self._slots[slot[1]])), template)
        return found


def _follow(value: Any, path: list[str]) -> Any:
    for key in path:
        if not isinstance(value, Mapping) or key not in value:
            raise RowError(f"the row has no '{'.'.join(path)}'.")
        value = value[key]
    return value


def how_to_map(part: str, column: str) -> str:
    return f"Choose with `columns: {{{part}: {column}}}` in the source, or with `--column {part}={column}`."


def as_text(value: Any) -> str:
    """A number stays as it was written, and a list or a mapping becomes JSON."""
    if isinstance(value, str):
        return value.strip()
    if isinstance(value, bytes):
        return value.decode(errors="replace").strip()
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    # A number that is missing in pandas is NaN, which differs from itself.
    return "" if value is None or value != value else str(value)
