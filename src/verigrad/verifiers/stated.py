"""Find the answer that a completion states, after any reasoning."""

import itertools
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from verigrad.verifiers.rows import from_cell

_MARKER = re.compile(
    r"^[ \t*]*(?:####|(?:final )?answer[ *]*:\**|the (?:final |correct )?answer is\b:?)", re.I | re.MULTILINE
)
_BOX_OR_BRACE = re.compile(r"\\(?:boxed|fbox) *\{|\\boxed +([^\s{$]+)|\\.|[{}]")
_BETWEEN_BOXES = re.compile(r"(?:[\s,;$.]|\\[()\[\]]|\bor\b|\band\b)*", re.IGNORECASE)


class Box(NamedTuple):
    content: str
    start: int
    end: int


def after_thinking(completion: str) -> str:
    """Without the thoughts before it, or a next question that the model made up after it."""
    text = completion.partition("\nQuestion:")[0].rpartition("</think>")[2].partition("<think>")[0]
    _, opened, inside = text.partition("<answer>")
    return (inside.partition("</answer>")[0] if opened else text).strip()


def stated_answer(completion: str) -> str:
    """What follows the first line that starts with a marker such as "Answer:", or else all of the text."""
    return _MARKER.split(after_thinking(completion), maxsplit=1)[-1].strip()


def boxes(text: str) -> list[Box]:
    """Each closed \\boxed{...} that is in no other."""
    found, depth, opening = [], 0, None
    for mark in _BOX_OR_BRACE.finditer(text):
        if opening is None and mark[1]:
            found.append(Box(mark[1].rstrip("."), mark.start(), mark.end()))
        elif opening is None and len(mark[0]) > 2:
            opening, depth = mark, 1
        elif opening is not None and mark[0] not in ("\\{", "\\}"):
            depth += mark[0].endswith("{") - (mark[0] == "}")
            if not depth:
                found.append(Box(text[opening.end() : mark.start()].strip(), opening.start(), mark.end()))
                opening = None
    return found


def final_box(text: str) -> str | None:
    """The last box's content. Boxes with only "and" or "or" between them are one list."""
    found = boxes(text)
    chosen = [box.content for box in found[-1:]]
    for later, earlier in itertools.pairwise(reversed(found)):
        if not _BETWEEN_BOXES.fullmatch(text, earlier.end, later.start):
            break
        chosen.insert(0, earlier.content)
    return ", ".join(dict.fromkeys(chosen)) if found else None


def accepted_answers(task: Mapping[str, Any]) -> list[str]:
    """The task's `answer`, and those of its `also_accepted`: a list, also as JSON, or text with | between them."""
    if task.get("answer") in (None, ""):
        raise ValueError("the task has no 'answer'")
    others = from_cell(cell.strip() if isinstance(cell := task.get("also_accepted", ""), str) else cell)
    others = others.split("|") if isinstance(others, str) else others if isinstance(others, list) else [others]
    return [text for answer in (task["answer"], *others) if answer is not None and (text := str(answer).strip())]
