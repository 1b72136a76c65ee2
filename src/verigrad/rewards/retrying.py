"""Find out whether a verifier's failure is the answer's doing or an outage, and wait an outage out."""

import logging
import time
from collections.abc import Mapping, Sequence
from typing import Any

from verigrad.errors import RewardDownError
from verigrad.rewards.guarded import Guarded
from verigrad.rewards.protocol import Calling, Reply, Score, has_failed
from verigrad.verifiers.verdict import Answer

logger = logging.getLogger(__name__)

_FIRST_WAIT, _LONGEST_WAIT = 0.5, 15
# How often an answer has to fail, while the verifier works on others, before it takes the blame.
_ATTEMPTS, _ATTEMPTS_OVER_A_NETWORK = 2, 4

Call = tuple[Mapping[str, Any], Answer, Calling]


class _Patience:
    def __init__(self, name: str, seconds: float) -> None:
        self._name, self._seconds = name, seconds
        self._wait, self._deadline = _FIRST_WAIT, 0.0

    def wait(self, cause: str) -> None:
        if not self._deadline:
            self._deadline = time.monotonic() + self._seconds
            logger.warning("%s is down, and is tried again for %g seconds: %s", self._name, self._seconds, cause)
        if (left := self._deadline - time.monotonic()) <= 0:
            raise RewardDownError(
                f"{self._name} is down, and was still so after reward.retry_seconds ({self._seconds:g}): {cause}\n"
                "Nothing was scored from that. Finished rounds are kept: run the same command when it is back."
            )
        time.sleep(min(self._wait, left))
        self._wait = min(2 * self._wait, _LONGEST_WAIT)


class Retrying:
    """Any failure in its replies is an answer's own. An outage that lasts raises `RewardDownError`."""

    def __init__(self, process: Guarded, retry_seconds: float) -> None:
        self.process, self._retry_seconds = process, retry_seconds
        # Calls that have worked. If one of them fails too, the verifier is down.
        self.controls: list[Call] = []
        self._best: tuple[float, Call] | None = None

    def __call__(
        self, task: Mapping[str, Any], answers: Sequence[Answer], calling: Calling, *, watch: bool = False
    ) -> Reply:
        is_a_group = self.process.takes_groups and len(answers) > 1
        if is_a_group:
            together = self._ask(task, answers, calling, watch)
            if not any(map(has_failed, together.scores)):
                return together
        replies = [self._alone((task, answer, calling), watch) for answer in answers]
        scores = [reply.scores[0] for reply in replies]
        sound = [number for number, score in enumerate(scores) if not has_failed(score)]
        if is_a_group and len(sound) > 1:
            # The function may compare a group's answers.
            again = self._ask(task, [answers[number] for number in sound], calling, watch).scores
            for number, score in zip(sound, again, strict=True):
                scores[number] = scores[number] if has_failed(score) else score
        read = sorted({name for reply in replies for name in reply.read})
        return Reply(scores, read, any(reply.met_wrong_type for reply in replies))

    def _ask(self, task: Mapping[str, Any], answers: Sequence[Answer], calling: Calling, watch: bool) -> Reply:
        reply = self.process(task, answers, calling, watch=watch)
        for answer, score in zip(answers, reply.scores, strict=True):
            # The best answer is the likeliest to have gone through all of the function, to any server behind it.
            if score and score.value is not None and (not self._best or score.value > self._best[0]):
                self._best = score.value, (task, answer, calling)
        return reply

    def _alone(self, call: Call, watch: bool) -> Reply:
        task, answer, calling = call
        patience, failures = _Patience(self.process.name, self._retry_seconds), 0
        while True:
            reply = self._ask(task, [answer], calling, watch)
            (score,) = reply.scores
            if score is None or score.value is not None:
                return reply
            if cause := self._outage(score):
                patience.wait(cause)
                failures = 0
                continue
            failures += 1
            if score.status == "timeout" or failures >= (_ATTEMPTS_OVER_A_NETWORK if score.outage else _ATTEMPTS):
                return reply

    def _outage(self, failure: Score) -> str | None:
        """The cause, if the failure is no fault of the answer's."""
        controls = self.controls or ([self._best[1]] if self._best else [])
        if failure.outage == "sure" or (failure.outage and not controls):
            return failure.feedback
        for task, answer, calling in controls:
            (score,) = self.process(task, [answer], calling).scores
            if score and has_failed(score):
                return f"it fails on an answer that it scored before. {score.feedback}"
        return None
