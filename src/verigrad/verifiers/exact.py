"""The `exact` verifier: the first line of the stated answer, or its first sentence, is the task's `answer`."""

from collections.abc import Mapping
from typing import Any

from verigrad.verifiers.stated import accepted_answers, stated_answer
from verigrad.verifiers.verdict import Verdict, malformed, right, wrong


def verify(task: Mapping[str, Any], completion: str, *, match_case: bool = False) -> Verdict:
    def plain(text: str) -> str:
        return " ".join((text if match_case else text.casefold()).split()).removesuffix(".")

    accepted, lines = accepted_answers(task), stated_answer(completion).splitlines()
    for answer in accepted:
        # An answer may itself begin with a marker, or be a full stop.
        expected = stated_answer(answer) or answer
        given = plain(" ".join(lines[: len(expected.splitlines())]))
        if lines and (given == plain(expected) or given.startswith(f"{plain(expected)}. ")):
            return right("That is the answer.", plain(accepted[0]))
    if not lines or not plain(lines[0]):
        return malformed("The answer is empty.")
    return wrong("That is not the answer.", plain(" ".join(lines[: len(accepted[0].splitlines())])))
