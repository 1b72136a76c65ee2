"""Get a run's steps to one tracker from a thread, so that the run waits for no tracker and fails with none."""

import contextlib
import json
import logging
import subprocess
import sys
import threading
import time
from collections.abc import Iterable
from multiprocessing.connection import wait
from pathlib import Path

from verigrad.report.trackers.messages import TITLES, Closing, Step, TrackedRun
from verigrad.util.processes import ChildProcess
from verigrad.util.redaction import redact
from verigrad.util.terminal import printable

logger = logging.getLogger(__name__)

# Long enough for a client to be imported, and for MLflow to set up a new database, on a busy machine.
_REPLY_SECONDS = 120.0
# Each try imports the client again, which takes seconds of a core from the training.
_FIRST_PAUSE, _LONGEST_PAUSE = 30.0, 600.0
_STEPS_AT_ONCE = 100


class Delivery:
    def __init__(self, run: TrackedRun, lock: Path) -> None:
        self._run, self._lock, self._home = run, lock.resolve(), Path.cwd()
        self._steps: list[Step] = []
        self._closing: Closing | None = None
        self._process: ChildProcess | None = None
        self._has_warned = self._is_abandoned = False
        # Guards all that changes above.
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._keep_trying, daemon=True)
        self._thread.start()

    def add(self, steps: Iterable[Step]) -> None:
        with self._changed:
            self._steps += steps
            self._changed.notify()

    def finish(self, closing: Closing) -> None:
        """Say that no step is to come. A tracker that has failed gets one more try."""
        with self._changed:
            self._closing = closing
            self._changed.notify()

    def wait_until(self, deadline: float) -> None:
        """Wait for the tracker to have everything, and give up at that time of the monotonic clock."""
        try:
            self._thread.join(max(0.0, deadline - time.monotonic()))
            if self._thread.is_alive():
                self._warn("it had not finished when the run ended")
        finally:
            with self._changed:
                self._is_abandoned = True
                process = self._process
            if process:
                process.stop()

    def _keep_trying(self) -> None:
        pause = _FIRST_PAUSE
        while True:
            is_last_try = self._closing is not None
            try:
                self._deliver()
                return
            except OSError as error:
                self._warn(str(error))
            if is_last_try:
                return
            with self._changed:
                self._changed.wait_for(lambda: self._closing, pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _deliver(self) -> None:
        """Start the client, and hand it every step from the first, as they come."""
        command = [sys.executable, "-P", "-m", "verigrad.report.trackers.client_process", str(self._lock)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        with self._changed:
            if self._is_abandoned:
                return
            process = self._process = ChildProcess(command, grace_seconds=1, cwd=self._home, **pipes)
        try:
            _ask(process, self._run)
            sent = 0
            while steps := self._steps_after(sent):
                _ask(process, {"steps": steps})
                sent += len(steps)
            _ask(process, {"closing": self._closing})
        finally:
            with contextlib.suppress(BrokenPipeError), process:
                process.stop()

    def _steps_after(self, sent: int) -> list[Step]:
        """Wait for more steps. There are none once the run has ended and all are sent."""
        with self._changed:
            self._changed.wait_for(lambda: self._closing or len(self._steps) > sent)
            return self._steps[sent : sent + _STEPS_AT_ONCE]

    def _warn(self, cause: str) -> None:
        with self._changed:
            if self._has_warned or self._is_abandoned:
                return
            self._has_warned = True
        logger.warning(
            "%s did not take the metrics (%.300s). The run is not affected. The tracker catches up once it works, "
            "or when the same command is run again.",
            TITLES[self._run.tracker],
            printable(redact(cause)),
        )


def _ask(process: ChildProcess, request: object) -> None:
    assert process.stdin
    assert process.stdout
    process.stdin.write(json.dumps(request).encode() + b"\n")
    process.stdin.flush()
    if not wait([process.stdout.fileno()], _REPLY_SECONDS):
        raise TimeoutError(f"it gave no answer in {_REPLY_SECONDS:g} seconds")
    if not (line := process.stdout.readline()).endswith(b"\n"):
        raise ChildProcessError(f"its client ended with status {process.wait()}")
    if failure := json.loads(line):
        raise ChildProcessError(failure)
