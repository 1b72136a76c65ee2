"""What a verifier says about one completion."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from verigrad.types import Message, Verdict

THINK, END_THINK = "<think>", "</think>"
# The feedback of an answer that no verifier is asked about.
CUT_OFF_THOUGHT = "The thought was never finished, so there is no answer. Think more briefly."


class Answer(NamedTuple):
    """What is judged of a completion."""

    # The content, which is what follows any thoughts.
    text: str
    ids: Sequence[int] = ()
    # All that comes before the content, with its think tags.
    thinking: str = ""
    # Of an episode with tools or an environment, whose last turn is `text`: its messages, and its outcome's fields.
    transcript: Sequence[Message] = ()
    outcome: Mapping[str, Any] | None = None

    @classmethod
    def split(cls, completion: str, ids: Sequence[int] = ()) -> "Answer":
        """The content is what follows the last thought. There is none if that thought is still open."""
        _, closed, content = completion.rpartition(END_THINK)
        if THINK in content:
            return cls("", ids, completion)
        content = content.lstrip() if closed else content
        return cls(content, ids, completion[: len(completion) - len(content)])

    @property
    def thoughts(self) -> str:
        return self.thinking.replace(THINK, "").replace(END_THINK, "").strip()

    @property
    def is_cut_off(self) -> bool:
        """Whether it ended inside a thought."""
        return self.thinking.rfind(THINK) > self.thinking.rfind(END_THINK)

    def joined(self) -> "Answer":
        """With the thoughts in its text, for a verifier that reads think tags itself."""
        return self._replace(text=self.thinking + self.text, thinking="")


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
