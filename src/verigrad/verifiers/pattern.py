"""The `regex` verifier.

Without a `pattern`, each task's answer is its own. A pattern's group named `answer` picks out the text to compare with
the task's answer. Any other pattern must match the whole of the stated answer.
"""

import re
from collections.abc import Mapping
from typing import Any

from verigrad.errors import InputError
from verigrad.verifiers import exact
from verigrad.verifiers.stated import accepted_answers, stated_answer
from verigrad.verifiers.verdict import Verdict, malformed, right, wrong


def prepare(pattern: Any = None) -> dict[str, Any]:
    try:
        return {"pattern": None if pattern is None else re.compile(str(pattern))}
    except re.error as error:
        raise InputError(f"The regex verifier's pattern '{pattern}' is not valid: {error}.") from error


def verify(task: Mapping[str, Any], completion: str, *, pattern: re.Pattern[str] | None = None) -> Verdict:
    if pattern and "answer" in pattern.groupindex:
        text = completion if "think>" in pattern.pattern else completion.rpartition("</think>")[2]
        if not (match := pattern.search(text)):
            return malformed(f"The answer should have the form {pattern.pattern}")
        return exact.verify(task, match["answer"] or "")
    pattern = pattern or re.compile(accepted_answers(task)[0])
    if not (text := stated_answer(completion)):
        return malformed("The answer is empty.")
    if match := pattern.fullmatch(text) or pattern.fullmatch(text.partition("\n")[0].strip()):
        return right("The answer matches.", match[0])
    return wrong("The answer does not match the pattern.", text)
