"""What a run and a verifier's process say to each other."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from verigrad.problems.verifiers.cells import with_columns
from verigrad.problems.verifiers.verdict import Answer, Verifier, judge
from verigrad.types import Logged, Status

# What an exception says of its cause: the reward is surely down, or it may be, or the answer may be at fault.
Outage = Literal["sure", "possible"] | None
# A task's key for its answer's cell, before any final answer was taken out of it.
AS_WRITTEN = "answer_as_written"
# And its key for the conversation as the model is asked it, without the solved examples.
AS_ASKED = "messages_as_asked"


class Calling(NamedTuple):
    """How a function that was written for TRL is handed its arguments."""

    # Whether prompts and completions are messages. None is as the task's prompt is, or else the other way.
    as_messages: bool | None = None
    # Whether a table's cells that spell a list or a number are given as one.
    typed_cells: bool = False
    # Whether the answer's column holds only the final answer, and not the cell as it was written.
    final_answer: bool = False
    # The source's columns. One that a row lacks is None, as in a Hugging Face data set.
    columns: tuple[str, ...] = ()


# A task, and answers to it.
Group = tuple[Mapping[str, Any], Sequence[Answer]]


class Request(NamedTuple):
    """One call of a verifier."""

    task: Mapping[str, Any]
    answers: Sequence[Answer]
    calling: Calling


class Score(NamedTuple):
    """What one verifier gave one answer."""

    # None if it failed.
    value: float | None
    # None if it gave only a number.
    correct: bool | None
    status: Status
    feedback: str
    extracted: str | None = None
    outage: Outage = None


class Reply(NamedTuple):
    # None where the function does not apply.
    scores: list[Score | None]
    # The columns that the function used, and whether a wrong type tripped it up, even inside its own `try`.
    read: list[str]
    met_wrong_type: bool = False
    # An error of the network that it caught itself before it gave a low score, as a failure.
    caught: Score | None = None
    # One for each answer, or none at all.
    logged: Sequence[Logged] = ()

    def logged_for(self, number: int) -> Logged:
        return self.logged[number] if self.logged else Logged()


def has_failed(score: Score | None) -> bool:
    return score is not None and score.value is None


def is_disturbed(reply: Reply) -> bool:
    """Whether the call timed out or met an error of the network, as too many calls at once can bring about."""
    return any(score and score.outage for score in (reply.caught, *reply.scores))


def timed_out(name: str, seconds: float, count: int, outage: Outage) -> Reply:
    return Reply(
        [Score(None, False, "timeout", f"{name} was stopped after {seconds:g} seconds.", None, outage)] * count, []
    )


def judged_by(verifier: Verifier, task: Mapping[str, Any], answers: Sequence[Answer], calling: Calling) -> Reply:
    """A built-in verifier's reply. Once `verifier` is bound, this is called as a verifier's process is."""
    whole = with_columns(task)
    verdicts = (judge(verifier, whole, answer.text) for answer in answers)
    return Reply([Score(one.reward, one.correct, one.status, one.feedback, one.extracted) for one in verdicts], [])
