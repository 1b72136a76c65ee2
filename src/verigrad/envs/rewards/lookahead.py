"""Make the calls that a verifier is known to be asked next ahead of their turn, and several at once."""

import contextlib
import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from verigrad.envs.rewards.protocol import Reply, Request, has_failed, is_disturbed
from verigrad.envs.rewards.verifier_process import VerifierProcess

# How many calls are sent together, for each that may run at once.
_DEPTH = 32


@dataclass
class _Expected:
    request: Request
    # What it gave ahead of its turn, and among how many calls at once. That is 0 until it has been tried.
    reply: Reply | None = None
    width: int = 0


class Lookahead:
    """Answers calls in the order that they are asked, as a verifier's process does, but sooner where it expects them.

    Only a reply with no failure is taken from ahead. Any other call is made again alone, so company fails no answer.
    """

    def __init__(self, process: VerifierProcess, concurrency: int) -> None:
        self._process, self._most = process, concurrency
        # Halved when a server cannot keep up, and widened by one after each batch.
        self._width = concurrency
        self._expected: deque[_Expected] = deque()

    @contextlib.contextmanager
    def expecting(self, requests: Iterable[Request]) -> Iterator[None]:
        """These will be asked in this order, perhaps with others between them. An outer expectation comes first."""
        if self._expected:
            yield
            return
        self._expected.extend(map(_Expected, requests))
        is_a_batch = len(self._expected) > 1
        try:
            yield
        finally:
            self._expected.clear()
            self._width = min(self._width + is_a_batch, self._most)

    def __call__(self, request: Request, *, watch: bool) -> Reply:
        if not self._expected or self._expected[0].request != request:
            return self._process(*request, watch=watch)
        if not self._expected[0].width and self._width > 1 and self._process.may_overlap:
            self._call_ahead()
        own = self._expected.popleft()
        if own.reply and not own.reply.caught and not any(map(has_failed, own.reply.scores)):
            return own.reply
        reply = self._process(*request, watch=watch)
        is_answers_fault = any(score and has_failed(score) and score.outage != "sure" for score in reply.scores)
        if own.reply and is_disturbed(own.reply) and not is_answers_fault:
            self._width = max(1, min(self._width, own.width // 2))
        return reply

    def _call_ahead(self) -> None:
        untried = [each for each in itertools.islice(self._expected, _DEPTH * self._width) if not each.width]
        if len(untried) < 2:
            return
        replies = self._process.together([each.request for each in untried], self._width)
        for each, reply in zip(untried, replies, strict=True):
            if reply:
                each.reply, each.width = reply, self._width
