"""Stand in for an episode's tools and environment with what they said when it was played, so a replay calls neither."""

import json
from collections import deque

from verigrad.envs.episodes.worlds import Crashed, NotStarted, Step, ToolResult
from verigrad.types import Outcome, Row, ToolCall

_DIVERGED = "The stored episode did not go this way."


class RecordedWorld:
    def __init__(self, stored: Row | None) -> None:
        """`stored` is the episode's row of the `rollouts` or the `evaluation` table."""
        if stored is None:
            raise NotStarted(_DIVERGED)
        self._ending, self._outcome = stored["ending"], Outcome(**json.loads(stored["outcome"] or "{}"))
        if self._ending == "not_started":
            raise NotStarted(self._outcome.feedback)
        self._replies = deque(each for each in json.loads(stored["transcript"] or "[]") if each["role"] != "assistant")

    def call(self, call: ToolCall) -> ToolResult:
        if not self._replies or self._replies[0]["role"] != "tool":
            return ToolResult(_DIVERGED, True)
        reply = self._replies.popleft()
        return ToolResult(reply["content"], reply["is_error"])

    def step(self, text: str) -> Step:
        if not self._replies or self._replies[0]["role"] != "user":
            raise Crashed(self._outcome.feedback if self._ending == "crashed" else _DIVERGED)
        reply = self._replies.popleft()
        ending = None if self._replies else self._ending
        return Step(reply["content"], reply["reward"], ending == "finished", ending == "out_of_turns")

    def outcome(self) -> Outcome:
        return self._outcome

    def close(self) -> None:
        """It holds no process."""
