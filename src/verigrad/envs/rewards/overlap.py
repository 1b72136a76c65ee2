"""Make several calls of a reward function at once, in its one process: in threads, and on its event loop."""

import asyncio
import faulthandler
import os
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from verigrad.envs.rewards.functions import RewardFunction
from verigrad.envs.rewards.independence import Independence
from verigrad.envs.rewards.outages import noting_exceptions
from verigrad.envs.rewards.protocol import Reply, Request, is_disturbed, timed_out

_GRACE_SECONDS = 1
# asyncio's own limit goes by the number of cores, though these threads only wait.
_MOST_THREADS = 1024


class Overlap:
    def __init__(self, function: RewardFunction, independence: Independence) -> None:
        self._function, self._independence = function, independence
        function.loop.set_default_executor(ThreadPoolExecutor(_MOST_THREADS))

    def __call__(self, requests: Sequence[Request], width: int, seconds: float) -> list[Reply | None]:
        """Reply to each request, `width` at once, with `seconds` for each answer.

        No more are begun after a timeout, an outage or an obstacle, and those left get None. A call that has timed out
        may still be running, so the process is then of no further use.
        """
        threads = ThreadPoolExecutor(width)
        self._independence.are_overlapping = True
        with Path(os.devnull).open("w") as nowhere, noting_exceptions([], of_several_calls=True):
            try:
                return self._function.loop.run_until_complete(
                    self._call_all(requests, width, seconds, threads, nowhere.fileno())
                )
            finally:
                faulthandler.cancel_dump_traceback_later()
                threads.shutdown(wait=False)

    async def _call_all(
        self, requests: Sequence[Request], width: int, seconds: float, threads: ThreadPoolExecutor, nowhere: int
    ) -> list[Reply | None]:
        replies: list[Reply | None] = [None] * len(requests)
        waiting = deque(enumerate(requests))
        # Each with its number and its deadline.
        running: dict[asyncio.Future[Reply], tuple[int, float]] = {}
        while (waiting or running) and not self._independence.obstacle:
            while waiting and len(running) < width:
                number, request = waiting.popleft()
                future = self._function.loop.run_in_executor(threads, self._call, request)
                running[future] = number, time.monotonic() + seconds * len(request.answers)
            left = [max(0.0, deadline - time.monotonic()) for _, deadline in running.values()]
            # Ends the process if a call holds up this loop, as one that is stuck in a regular expression does.
            faulthandler.dump_traceback_later(max(left) + _GRACE_SECONDS, file=nowhere, exit=True)
            await asyncio.wait(running, timeout=min(left), return_when=asyncio.FIRST_COMPLETED)
            for future, (number, deadline) in list(running.items()):
                is_late = time.monotonic() >= deadline
                if is_late or future.done():
                    del running[future]
                    count = len(requests[number].answers)
                    reply = timed_out("It", seconds * count, count, "possible") if is_late else future.result()
                    replies[number] = reply
                    if is_disturbed(reply):
                        waiting.clear()
        return replies

    def _call(self, request: Request) -> Reply:
        return self._function(*request, watch=True)
