"""The verifier `environment`, which reads what an environment said of an episode."""

from collections.abc import Mapping, Sequence
from typing import Any

from verigrad.envs.rewards.protocol import Calling, Reply, Score
from verigrad.problems.verifiers.verdict import Answer, spelling
from verigrad.types import MAX_REWARD, Outcome

# Sums such as 0.7 + 0.2 + 0.1 differ in their last digit.
_ROUNDING = 1e-9


def judged_by_environment(
    pass_mark: float | None, task: Mapping[str, Any], answers: Sequence[Answer], calling: Calling
) -> Reply:
    """Once `pass_mark` is bound, this is called as a verifier's process is."""
    return Reply([_score(answer, pass_mark) for answer in answers], [])


def _score(answer: Answer, pass_mark: float | None) -> Score | None:
    """None for an answer that no environment has seen or rewarded."""
    reward, correct, feedback, _ = Outcome(**answer.outcome or {})
    if reward is None:
        return Score(None, False, "error", feedback) if feedback else None
    if not abs(reward) <= MAX_REWARD:
        return Score(None, False, "error", f"The environment gave {reward:g}, which is no usable reward.")
    if correct is None and pass_mark is not None:
        correct = reward >= pass_mark - _ROUNDING * abs(pass_mark)
    elif correct is None:
        # A game that charges for each step pays a win less than 1 in all.
        steps = [message.get("reward") for message in answer.transcript if message["role"] == "user"]
        correct = any(each is not None and each >= 1 - _ROUNDING for each in (reward, *steps[-1:]))
    return Score(float(reward), correct, "ok", feedback or f"The environment gave {reward:g}.", spelling(answer.text))
