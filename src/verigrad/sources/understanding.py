"""Read a row as a task."""

import hashlib
import json
import re
import string
from collections.abc import Mapping
from typing import Any

from verigrad.problems.source import Task
from verigrad.sources.columns import Layout, RowError, as_text
from verigrad.verifiers.rows import from_cell
from verigrad.verifiers.stated import final_box

Messages = list[dict[str, str]]

MAX_LEVEL = 1000
_LEVEL_OF = {
    "": 1,
    "easy": 1,
    "medium": 2,
    "hard": 3,
    **{form.format(n): n for n in range(1, MAX_LEVEL + 1) for form in ("{}", "{}.0", "level {}")},
}
# GSM8K's worked solutions end in one of these.
_LAST_LINE = re.compile(r"#### *(\S.*)|A: *(-?[\d,.]+)")
_BROKEN_CHAT = re.compile(r"""\[\{['"](?:role|content)['"]:""")


class Interpreter:
    """Holds what the rows of one source share."""

    def __init__(self, mapping: Mapping[str, str], category: str, *, needs_question: bool = True) -> None:
        self._mapping, self._category, self._needs_question = mapping, category, needs_question
        self._layouts: dict[tuple[str, ...], Layout] = {}

    def layout(self, row: Mapping[str, Any]) -> Layout:
        if (columns := tuple(row)) not in self._layouts:
            self._layouts[columns] = Layout(columns, self._mapping)
        return self._layouts[columns]

    def essentials(self, parts: Mapping[str, Any], layout: Layout) -> tuple[str, Messages | None, str, str | None]:
        """The question, its conversation, the answer and any working beside it: all that can make a row faulty."""
        question, messages, reply = _asked(parts.get("question"))
        if not question and self._needs_question:
            raise RowError("the question is empty." if "question" in parts else layout.lack_of("question"))
        if parts.get("choices"):
            question += _lettered(parts["choices"])
            messages = messages and [*messages[:-1], {"role": "user", "content": question}]
        answer, working = split_answer(parts.get("answer", reply))
        return question, messages, answer, working

    def answer_as_written(self, row: Mapping[str, Any]) -> Any:
        """The answer's cell, untouched, or None if the row has none."""
        return self.layout(row).parts(row).get("answer")

    def read(self, row: Mapping[str, Any]) -> Task:
        """`id` is empty if the row has none."""
        layout = self.layout(row)
        question, messages, answer, working = self.essentials(parts := layout.parts(row), layout)
        steps = parts.get("reasoning_steps")
        return {
            "id": as_text(parts.get("id")),
            "question": question,
            "answer": answer,
            "category": as_text(parts.get("category")) or self._category,
            "difficulty": level_of(parts.get("difficulty")) or 1,
            "reasoning_steps": (steps and ("\n".join(listed(steps)) or as_text(steps))) or working,
            "messages": messages,
            "row": row,
        }


def level_of(difficulty: Any) -> int | None:
    return _LEVEL_OF.get(as_text(difficulty).lower())


def whole_prompt(question: str, messages: Messages | None) -> str:
    return "\n".join(turn["content"] for turn in messages) if messages else question


def content_key(text: str) -> bytes:
    """Blind to case and spacing, so that near twins fall in one split."""
    return hashlib.blake2b(" ".join(text.casefold().split()).encode(errors="replace"), digest_size=8).digest()


def for_table(task: Task) -> Task:
    as_json = {name: task[name] and json.dumps(task[name], default=str) for name in ("messages", "row")}
    return task | as_json


def split_answer(value: Any) -> tuple[str, str | None]:
    """The final answer, and the working before it, where one cell holds both."""
    if isinstance(value, list) and (messages := as_messages(value)):
        value = messages[-1]["content"]
    text = as_text(value)
    if "\n" in text:
        working, _, last = text.rpartition("\n")
        if match := _LAST_LINE.fullmatch(last):
            return match[1] or match[2], working.strip()
    if "\\boxed" in text and (boxed := final_box(text)):
        return boxed, text
    return text, None


def listed(value: Any) -> list[str]:
    """A list, or one that a table's cell holds as JSON. Anything else is empty."""
    value = from_cell(value)
    return [as_text(item) for item in value] if isinstance(value, list) else []


def _lettered(choices: Any) -> str:
    if isinstance(choices, dict):
        choices = choices.get("text") or list(choices.values())
    texts = listed(choices) or as_text(choices).split("|")
    if not 1 < len(texts) <= len(string.ascii_uppercase):
        raise RowError("the choices should be a list of 2 to 26, or have | between them. Rename any other column.")
    pairs = zip(string.ascii_uppercase, texts, strict=False)
    return "".join(f"\n{letter}. " + re.sub(rf"^\(?{letter}[.):] ", "", text.strip()) for letter, text in pairs)


def as_messages(value: Any) -> Messages | None:
    value = from_cell(value)
    if not (value and isinstance(value, list) and all(isinstance(turn, dict) and "role" in turn for turn in value)):
        return None
    return [{"role": as_text(turn["role"]).lower(), "content": _text_of(turn.get("content"))} for turn in value]


def _text_of(content: Any) -> str:
    if not isinstance(content, list):
        return as_text(content)
    if not all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        raise RowError("a message holds something other than text.")
    return "\n".join(as_text(part.get("text")) for part in content)


def _asked(value: Any) -> tuple[str, Messages | None, str | None]:
    """The question, the conversation that ends with it, and the assistant's reply if that follows."""
    if isinstance(value, str) and not value.startswith("["):
        return value.strip(), None, None
    reply = None
    if messages := as_messages(value):
        if messages[-1]["role"] == "assistant":
            reply = messages.pop()["content"]
        if not messages or messages[-1]["role"] != "user":
            raise RowError("the conversation does not end with a user's message, or with the reply to one.")
        value = messages[-1]["content"]
    elif isinstance(value, list | dict | bytes) or (isinstance(value, str) and _BROKEN_CHAT.match(value)):
        raise RowError(f"the question should be text, or messages with a role and content, not {value!r:.60}.")
    return as_text(value), messages, reply
