"""Run a verifier in a process of its own, which is killed if it takes too long."""

import contextlib
import json
import logging
import os
import selectors
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from verigrad.config.reward import VerifierEntry
from verigrad.errors import InputError, RunError
from verigrad.rewards.inputs import pin_verifier
from verigrad.verifiers.verdict import Answer, Verdict, failed

logger = logging.getLogger(__name__)

# A reward function may load a model of its own.
START_SECONDS = 600
# The system cannot wait much longer in one call.
_MOST_SECONDS = 2_000_000


class Guarded:
    """The clock starts when an answer's own work does, so waiting in a queue never times one out."""

    def __init__(self, entry: VerifierEntry, seconds: float, rounds: int) -> None:
        self._entry, self._seconds, self._rounds = entry, seconds, rounds
        self._pins, self._home, self._turn = pin_verifier(entry), Path.cwd(), threading.Lock()
        self._has_warned = False
        self._start()

    def __call__(self, task: Mapping[str, Any], answers: Sequence[Answer]) -> list[Verdict | None]:
        with self._turn:
            if self._takes_groups and len(answers) > 1:
                together = self._judge(task, answers)
                if not (faults := [verdict for verdict in together if verdict and verdict.reward is None]):
                    return together
                # Each is tried alone, so that only those at fault lose their rewards.
                self._warn_once(faults[0].feedback)
            return [self._judge(task, [answer])[0] for answer in answers]

    def _warn_once(self, cause: str) -> None:
        if not self._has_warned:
            logger.warning(
                "%s failed on a group. The answers of such groups are scored one at a time, "
                "which is wrong for a reward that compares them. The first cause: %s",
                self._entry.name,
                cause,
            )
        self._has_warned = True

    def _judge(self, task: Mapping[str, Any], answers: Sequence[Answer]) -> list[Verdict | None]:
        if not self._stop.alive:
            self._refuse_edited_code()
            self._start()
        seconds = min(self._seconds * len(answers), _MOST_SECONDS)
        try:
            reply = self._ask({"task": dict(task), "answers": answers, "seconds": seconds}, seconds)
        except TimeoutError:
            feedback = f"{self._entry.name} was stopped after {seconds:g} seconds."
            return [Verdict(None, False, "timeout", feedback)] * len(answers)
        except ChildProcessError as error:
            return [failed(f"{self._entry.name}: {error}")] * len(answers)
        return [fields and Verdict(**fields) for fields in reply]

    def _refuse_edited_code(self) -> None:
        with contextlib.chdir(self._home):
            if pin_verifier(self._entry) != self._pins:
                raise RunError(f"{self._entry.name}: has changed during the run. Put it back, and run it again.")

    def _start(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-B", "-m", "verigrad.rewards.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=self._home,
            # So that a function which iterates over a set gives the same reward after a resume.
            env={"PYTHONHASHSEED": "0", **os.environ},
            # Out of Ctrl-C's reach, and a group that can be killed with whatever it has started.
            start_new_session=True,
        )
        self._stop = weakref.finalize(self, _kill, self._process)
        settings = {"entry": self._entry.model_dump(), "rounds": self._rounds}
        try:
            reply = self._ask(settings, START_SECONDS)
        except (TimeoutError, ChildProcessError) as error:
            raise InputError(f"{self._entry.name}: does not load: {error}") from error
        if "refusal" in reply:
            self._stop()
            raise InputError(reply["refusal"])
        self._takes_groups = reply["takes_groups"]

    def _ask(self, request: object, seconds: float) -> Any:
        to_worker, from_worker = self._process.stdin, self._process.stdout
        assert to_worker
        assert from_worker
        try:
            with contextlib.suppress(BrokenPipeError):
                to_worker.write(json.dumps(request).encode() + b"\n")
                to_worker.flush()
            with selectors.DefaultSelector() as selector:
                selector.register(from_worker, selectors.EVENT_READ)
                if not selector.select(seconds):
                    raise TimeoutError(f"it took more than {seconds:g} seconds.")
            if not (line := from_worker.readline()).endswith(b"\n"):
                raise ChildProcessError(f"its process ended with status {self._process.wait()}.")
        except BaseException:
            # Also on Ctrl-C, after which a late reply would be taken for the next answer's.
            self._stop()
            raise
        return json.loads(line)


def _kill(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(BrokenPipeError), process, contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
