"""The section that says how a task is put to the model."""

import json
import re
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, Field

from verigrad.config.values import Integer, Section, Text, holding
from verigrad.problems.verifiers.cells import RowError, as_passage, follow, plain_name

# Braces after a LaTeX command are its argument, as in \boxed{x}.
_SLOT = re.compile(r"\\[A-Za-z]+\{(?!question\})[^{}]*\}|\{(\w[\w .-]*)\}")


def _asks(template: str) -> str:
    """Beside {question}, a slot of a like name may be a column."""
    return template if "{question}" in template else holding("{question}")(template)


class Prompt(Section):
    examples: Annotated[Integer, Field(ge=0, le=100)] = 3
    system: Text | None = None
    chat: bool = True
    question: Annotated[str, AfterValidator(_asks)] = "{question}"
    answer: Annotated[str, AfterValidator(holding("{answer}", optional=["{reasoning_steps}"]))] = "{answer}"

    @property
    def columns(self) -> tuple[str, ...]:
        """What `question` names that may be a column. {answer} never is: it shows the model a form to reply in."""
        names = dict.fromkeys(_SLOT.findall(self.question))
        return tuple(name for name in names if plain_name(name) not in ("", "question", "answer"))

    def asked(self, task: Mapping[str, Any]) -> str:
        """The text that asks a task. It is filled in once, so braces in a cell stay as they are."""
        values = self._cells(task) | {"question": self.own_question(task)}
        return _SLOT.sub(lambda slot: values.get(slot[1], slot[0]), self.question)

    def own_question(self, task: Mapping[str, Any]) -> str:
        """What {question} stands for: the task's question, without the paragraphs that have a slot of their own."""
        question = f"\n\n{task['question']}\n\n"
        for text in filter(None, self._cells(task).values()):
            rest = question.replace(f"\n\n{text}\n\n", "\n\n", 1)
            question = rest if rest.strip() else question
        return question[2:-2]

    def answered(self, task: Mapping[str, Any]) -> str:
        """A task's own answer, as a solved example shows it."""
        return re.sub(r"\{(answer|reasoning_steps)\}", lambda slot: task.get(slot[1]) or "", self.answer).strip()

    def _cells(self, task: Mapping[str, Any]) -> dict[str, str]:
        """The text for each slot that names a column of the task's row."""
        if not (self.columns and task.get("row")):
            return {}
        row = {plain_name(column): value for column, value in json.loads(task["row"]).items()}
        cells = {}
        for name in self.columns:
            first, *inner = [name] if plain_name(name) in row else name.split(".")
            try:
                cells[name] = as_passage(follow(row, [plain_name(first), *inner]))
            except RowError:
                continue
        return cells
