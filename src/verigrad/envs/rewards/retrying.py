"""Find out whether a verifier's failure is the answer's doing or an outage, and wait an outage out."""

import contextlib
import heapq
import itertools
import logging
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from verigrad.envs.rewards.lookahead import Lookahead
from verigrad.envs.rewards.protocol import Calling, Group, Reply, Request, Score, has_failed
from verigrad.envs.rewards.verifier_process import VerifierProcess
from verigrad.problems.verifiers import BUILT_IN
from verigrad.problems.verifiers.verdict import Answer
from verigrad.util.errors import RewardDownError

logger = logging.getLogger(__name__)

_FIRST_WAIT, _LONGEST_WAIT = 0.5, 15
# How often an answer has to fail, while the verifier works on others, before it takes the blame.
_ATTEMPTS, _ATTEMPTS_OVER_A_NETWORK = 2, 4
_CONTROLS = 3

Call = tuple[Mapping[str, Any], Answer, Calling]


class _Backoff:
    def __init__(self, name: str, seconds: float) -> None:
        self._name, self._seconds = name, seconds
        self._wait, self._deadline = _FIRST_WAIT, 0.0

    def wait(self, cause: str) -> None:
        if not self._deadline:
            self._deadline = time.monotonic() + self._seconds
            logger.warning("%s is down, and is tried again for %g seconds: %s", self._name, self._seconds, cause)
        left = self._deadline - time.monotonic()
        if left <= 0:
            raise RewardDownError(
                f"{self._name} is down, and was still so after reward.retry_seconds ({self._seconds:g}): {cause}\n"
                "Nothing was scored from that, and a run keeps its finished rounds. Try again when it is back."
            )
        time.sleep(min(self._wait, left))
        self._wait = min(2 * self._wait, _LONGEST_WAIT)


class RetryingVerifier:
    """Calls a verifier until any failure left is an answer's own. An outage that lasts raises `RewardDownError`."""

    def __init__(self, process: VerifierProcess, retry_seconds: float, concurrency: int) -> None:
        self.process, self._retry_seconds = process, retry_seconds
        self._lookahead = Lookahead(process, concurrency)
        # By score, calls that have worked. The best are the likeliest to have reached any server behind the function.
        self._controls: dict[float, Call] = {}
        # For a function that has only ever raised: a call on which it did so promptly, and of its own accord.
        self._refused: Call | None = None
        self._paddings = itertools.count()

    def __call__(
        self, task: Mapping[str, Any], answers: Sequence[Answer], calling: Calling, *, watch: bool = False
    ) -> Reply:
        """Score the answers."""
        with self.expecting([(task, answers)], calling):
            reply = self._outlasting(task, asked := self._to_ask(answers), calling, watch)
        if len(asked) == len(answers):
            return reply
        by_text = {answer.text: score for answer, score in zip(asked, reply.scores, strict=True)}
        return reply._replace(scores=[by_text[answer.text] for answer in answers], logged=())

    def expecting(self, groups: Iterable[Group], calling: Calling) -> contextlib.AbstractContextManager[None]:
        """Say which groups will be scored next, in order, so that their calls can overlap."""
        return self._lookahead.expecting(self._requests(groups, calling))

    def _requests(self, groups: Iterable[Group], calling: Calling) -> Iterator[Request]:
        for task, answers in groups:
            if self.process.takes_groups:
                yield Request(task, list(answers), calling)
            else:
                yield from (Request(task, [answer], calling) for answer in self._to_ask(answers))

    def _to_ask(self, answers: Sequence[Answer]) -> Sequence[Answer]:
        """A built-in verifier reads only the text, and says the same of it each time."""
        if self.process.name not in BUILT_IN:
            return answers
        return [Answer(text) for text in dict.fromkeys(answer.text for answer in answers)]

    def _outlasting(self, task: Mapping[str, Any], answers: Sequence[Answer], calling: Calling, watch: bool) -> Reply:
        """A function may hide an outage behind None or a low score, so those are looked into too."""
        backoff, earlier = _Backoff(self.process.name, self._retry_seconds), None
        while True:
            reply = self._isolating(task, answers, calling, watch)
            if not reply.caught and (None not in reply.scores or reply.scores == earlier):
                return reply
            if cause := self._outage(reply.caught):
                backoff.wait(cause)
                earlier = None
            elif earlier:
                return reply
            else:
                earlier = reply.scores

    def keep_as_control(self, call: Call, score: Score | None) -> None:
        if score and score.value is not None:
            self._controls[score.value] = call
            self._controls = dict(heapq.nlargest(_CONTROLS, self._controls.items(), key=lambda item: item[0]))

    def _isolating(self, task: Mapping[str, Any], answers: Sequence[Answer], calling: Calling, watch: bool) -> Reply:
        is_a_group = self.process.takes_groups and len(answers) > 1
        if is_a_group:
            together = self._ask(task, answers, calling, watch)
            if not any(map(has_failed, together.scores)):
                return together
        replies = [self._alone(task, answer, calling, watch) for answer in answers]
        scores = [reply.scores[0] for reply in replies]
        logged = [reply.logged_for(0) for reply in replies]
        sound = [number for number, score in enumerate(scores) if not has_failed(score)]
        if is_a_group and len(sound) > 1:
            # The function may compare a group's answers.
            replies.append(self._ask(task, [answers[number] for number in sound], calling, watch))
            for place, (number, score) in enumerate(zip(sound, replies[-1].scores, strict=True)):
                if not has_failed(score):
                    scores[number] = score
                    logged[number] = replies[-1].logged_for(place)
        read = sorted({name for reply in replies for name in reply.read})
        caught = next((reply.caught for reply in replies if reply.caught), None)
        return Reply(scores, read, any(reply.met_wrong_type for reply in replies), caught, logged)

    def _ask(self, task: Mapping[str, Any], answers: Sequence[Answer], calling: Calling, watch: bool) -> Reply:
        reply = self._lookahead(Request(task, list(answers), calling), watch=watch)
        if reply.caught:
            return reply
        for answer, score in zip(answers, reply.scores, strict=True):
            if score and score.value not in self._controls:
                self.keep_as_control((task, answer, calling), score)
            if score and has_failed(score) and not score.outage and len(answers) == 1:
                self._refused = self._refused or (task, answer, calling)
        return reply

    def _alone(self, task: Mapping[str, Any], answer: Answer, calling: Calling, watch: bool) -> Reply:
        backoff, failures = _Backoff(self.process.name, self._retry_seconds), 0
        while True:
            reply = self._ask(task, [answer], calling, watch)
            (score,) = reply.scores
            if score is None or score.value is not None:
                return reply
            if cause := self._outage(score):
                backoff.wait(cause)
                failures = 0
                continue
            failures += 1
            if failures >= self._attempts(score):
                return reply

    def _attempts(self, failure: Score) -> int:
        if failure.status == "timeout":
            return _ATTEMPTS if self.process.is_networked else 1
        return _ATTEMPTS_OVER_A_NETWORK if failure.outage else _ATTEMPTS

    def _outage(self, failure: Score | None) -> str | None:
        """The cause, if a failure, or else a score of None, is no fault of the answer's."""
        # A control that never got as far as the server says nothing of it.
        has_control = (self._controls or self._refused) and self.process.has_reached_server == self.process.is_networked
        if failure and (failure.outage == "sure" or (failure.outage and not has_control)):
            return failure.feedback
        if not self._failing_control(failure):
            return None
        self.process.restart()
        return self._failing_control(failure)

    def _failing_control(self, failure: Score | None) -> str | None:
        controls = list(self._controls.values())[: _CONTROLS if failure else 1]
        for task, answer, calling in controls:
            (score,) = self.process(task, [answer], calling).scores
            if score is None or has_failed(score):
                return f"it fails on an answer that it scored before. {score.feedback if score else 'It gave None.'}"
        if not (failure and failure.outage):
            return None
        others = controls if self.process.is_networked else []
        for task, answer, calling in others or ([self._refused] if self._refused and not controls else []):
            # In a new spelling, so that no cache answers for the server.
            anew = answer._replace(text=answer.text + " " * (1 + next(self._paddings) % 100))
            reply = self.process(task, [anew], calling)
            if (score := reply.caught or reply.scores[0]) and score.outage:
                return f"it fails on an answer that it could judge before. {score.feedback}"
        return None
