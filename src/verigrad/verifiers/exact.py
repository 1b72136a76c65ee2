"""The `exact` verifier: the first line of the stated answer, or its first sentence, is the task's `answer`."""

import unicodedata
from collections.abc import Mapping
from typing import Any

from verigrad.verifiers.stated import accepted_answers, stated_answer
from verigrad.verifiers.verdict import Verdict, malformed, right, wrong

# So many times the words of the answer are a fault of form.
_WORDY = 3


def verify(task: Mapping[str, Any], completion: str, *, match_case: bool = False) -> Verdict:
    def plain(text: str) -> str:
        text = unicodedata.normalize("NFC", text if match_case else text.casefold())
        return " ".join((text.strip("* ") or text).split()).removesuffix(".")

    accepted, lines = accepted_answers(task), stated_answer(completion).splitlines()
    is_a_list = any(line.lstrip().startswith("2. ") for line in lines[1:])
    for answer in accepted:
        # An answer may itself begin with a marker, or be a full stop.
        expected = stated_answer(answer) or answer
        given = plain(" ".join(lines[: len(expected.splitlines())]))
        if lines and (given == plain(expected) or (given.startswith(f"{plain(expected)}. ") and not is_a_list)):
            return right("That is the answer.", plain(accepted[0]))
    if not (given := plain(" ".join(lines[: len(accepted[0].splitlines())]))):
        return malformed("The answer is empty.")
    if len(given.partition(". ")[0].split()) > _WORDY * len(accepted[0].split()):
        return malformed("Give the answer alone, without a sentence around it.")
    return wrong("That is not the answer.", given)
