"""What a verifier says about one completion."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from verigrad.types import Verdict


class Answer(NamedTuple):
    text: str
    ids: Sequence[int] = ()


Verifier = Callable[[Mapping[str, Any], str], Verdict]


def right(feedback: str, extracted: str) -> Verdict:
    return Verdict(1.0, True, "ok", feedback, extracted)


def wrong(feedback: str, extracted: str) -> Verdict:
    return Verdict(-1.0, False, "ok", feedback, extracted)


def malformed(feedback: str) -> Verdict:
    return Verdict(-1.0, False, "malformed", feedback)


def spelling(text: str) -> str:
    """One text for those that differ only in case and spacing."""
    return " ".join(text.casefold().split())


def judge(verifier: Verifier, task: Mapping[str, Any], completion: str) -> Verdict:
    """Run a verifier, and turn its own failure into an `error` verdict."""
    try:
        verdict = verifier(task, completion)
        if not isinstance(verdict, Verdict):
            raise TypeError(f"it returned {type(verdict).__name__}, not a Verdict")
        has_reward = verdict.reward is not None and math.isfinite(verdict.reward)
    except Exception as error:
        return Verdict(None, False, "error", f"The verifier failed: {type(error).__name__}: {error}")
    if verdict.status in ("ok", "malformed") and not has_reward:
        return Verdict(None, False, "error", f"The verifier gave the reward {verdict.reward}.")
    return verdict
