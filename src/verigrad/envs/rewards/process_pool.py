"""Run a built-in verifier that keeps a core busy in a process for each core."""

import os
import queue
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from verigrad.config.text_settings import VerifierEntry
from verigrad.envs.rewards.protocol import Reply, Request
from verigrad.envs.rewards.verifier_process import VerifierProcess

# Any other judges a round's answers in less time than a second process takes to start.
POOLED = ("code",)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class ProcessPool(VerifierProcess):
    """A verifier's process, which starts more like itself when it is given several calls."""

    def __init__(self, entry: VerifierEntry, seconds: float, rounds: int) -> None:
        super().__init__(entry, seconds, rounds)
        self._others: list[VerifierProcess] = []

    @property
    def may_overlap(self) -> bool:
        return usable_cores() > 1

    def together(self, requests: Sequence[Request], width: int) -> list[Reply | None]:
        count = min(width, usable_cores(), len(requests))
        threads = ThreadPoolExecutor(count)
        idle: queue.SimpleQueue[VerifierProcess] = queue.SimpleQueue()

        def call(request: Request) -> Reply:
            process = idle.get()
            try:
                return process(*request)
            finally:
                idle.put(process)

        try:
            missing = [self._entry] * (count - 1 - len(self._others))
            self._others += threads.map(lambda entry: VerifierProcess(entry, self._seconds, self._rounds), missing)
            for process in (self, *self._others):
                idle.put(process)
            return list(threads.map(call, requests))
        except BaseException:
            # As after Ctrl-C. Python would wait at its exit for the answers that are being judged.
            threads.shutdown(wait=False, cancel_futures=True)
            for process in (self, *self._others):
                process._stop()
            raise
        finally:
            threads.shutdown(wait=False)
