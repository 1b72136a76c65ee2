"""What SDPO's teacher is told beside the question: a peer's right answer, and the verifier's feedback."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from verigrad.config.algorithms import Reprompt
from verigrad.types import FAILURES, Row

_THINKING = re.compile(r"<think>.*?</think>\s*", re.DOTALL)


class Hints(NamedTuple):
    solution: str | None = None
    feedback: str | None = None
    attempt: str = ""

    def shortened(self, most: int) -> "Hints":
        return Hints(
            self.solution and self.solution[:most], self.feedback and self.feedback[:most], self.attempt[:most]
        )


def is_success(row: Row, rule: Reprompt) -> bool:
    if row["status"] in FAILURES:
        return False
    return bool(row["correct"] if rule.threshold is None else row["reward"] >= rule.threshold)


def hints_for(group: Sequence[Row], rule: Reprompt) -> list[Hints | None]:
    """For each of a group's rollouts, with their verdicts. None means that the teacher would know nothing more."""
    successes = [row for row in group if rule.use_solution and is_success(row, rule)]
    found: list[Hints | None] = []
    for row in group:
        solution = next((peer["completion"] for peer in successes if peer is not row or not rule.exclude_self), None)
        if solution and rule.remove_thinking:
            solution = _THINKING.sub("", solution)
        wanted = rule.use_feedback and not (rule.feedback_only_without_solution and solution is not None)
        feedback = row["feedback"] if wanted and (row["feedback"] or "").strip() else None
        # An answer that no reward applies to is not trained on.
        is_blank = row["reward"] is None or (solution is None and feedback is None)
        found.append(None if is_blank else Hints(solution, feedback, row["completion"]))
    return found


def write_reprompt(question: str, hints: Hints | None, rule: Reprompt) -> str:
    if hints is None:
        return question
    solution = "" if hints.solution is None else _fill(rule.solution_template, text=hints.solution)
    feedback = (
        "" if hints.feedback is None else _fill(rule.feedback_template, text=hints.feedback, attempt=hints.attempt)
    )
    return _fill(rule.template, question=question, solution=solution, feedback=feedback)


def _fill(template: str, **slots: str) -> str:
    """In one pass, so that braces in what is put in stay as they are."""
    return re.sub(r"\{(\w+)\}", lambda slot: slots.get(slot[1], slot[0]), template)


def fit(hints: Hints, encode: Callable[[Hints], Sequence[int]], limit: int) -> Sequence[int] | None:
    """Shortens the hints from their ends. Cutting the prompt itself would lose the header of the assistant's turn."""
    if len(ids := encode(hints)) <= limit:
        return ids
    fitting, low, high = None, 0, max(len(text or "") for text in hints)
    while high - low > 1:
        middle = (low + high) // 2
        if len(ids := encode(hints.shortened(middle))) <= limit:
            fitting, low = ids, middle
        else:
            high = middle
    return fitting
