"""The `exact` verifier: the completion's first line, or its first sentence, is the task's `answer`."""

from collections.abc import Mapping
from typing import Any

from verigrad.verifiers.verdict import Verdict, malformed, right, wrong


def _plain(text: str) -> str:
    return " ".join(text.casefold().split()).removesuffix(".")


def verify(task: Mapping[str, Any], completion: str) -> Verdict:
    if task.get("answer") is None:
        raise ValueError("the task has no 'answer'")
    expected = str(task["answer"]).strip()
    lines = completion.strip().splitlines()[: max(1, len(expected.splitlines()))]
    given = _plain(" ".join(lines))
    if not given:
        return malformed("The answer is empty.")
    if given == _plain(expected) or given.startswith(f"{_plain(expected)}. "):
        return right("That is the answer.", _plain(expected))
    return wrong("That is not the answer.", given)
