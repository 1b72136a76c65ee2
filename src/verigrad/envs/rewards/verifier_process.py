"""Run a verifier in a process of its own, which is killed if it takes too long."""

import contextlib
import json
import logging
import os
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Mapping, Sequence
from multiprocessing.connection import wait
from pathlib import Path
from typing import IO, Any

from verigrad.config.credentials import options_of
from verigrad.config.text_settings import VerifierEntry
from verigrad.envs.rewards.protocol import Calling, Reply, Request, Score, is_disturbed, timed_out
from verigrad.problems.verifiers import BUILT_IN, SELF_TIMED
from verigrad.problems.verifiers.verdict import Answer
from verigrad.types import Logged
from verigrad.util.errors import InputError, RunError
from verigrad.util.hashing import hash_file
from verigrad.util.output_forwarder import OutputForwarder
from verigrad.util.processes import ChildProcess
from verigrad.util.redaction import known_secrets, remember
from verigrad.util.user_code import file_of, file_use, names_function, pin_code

logger = logging.getLogger(__name__)

# A reward function may load a model of its own.
START_SECONDS = 600
# The system cannot wait much longer in one call.
_MOST_SECONDS = 2_000_000


class VerifierProcess:
    """Calls a verifier in its process, and starts that again after a crash or a timeout.

    The clock starts when an answer's own work does, so waiting in a queue never times one out.
    """

    def __init__(self, entry: VerifierEntry, seconds: float, rounds: int) -> None:
        self.name = entry.name
        # Whether the function has tried to reach a server, and whether a call that did so has worked.
        self.is_networked = False
        self.has_reached_server = False
        self.has_slept = False
        # What a function that waits has done that keeps its calls from overlapping. A restart does not forget it.
        self.obstacle: str | None = None
        self._may_overlap = False
        self._entry = entry
        self._seconds = _MOST_SECONDS if entry.name in SELF_TIMED else seconds
        self._rounds = rounds
        self._pins = pin_verifier(entry)
        self._options = options_of(entry)
        self._home = Path.cwd()
        self._lock = threading.Lock()
        self._start()

    def __call__(
        self, task: Mapping[str, Any], answers: Sequence[Answer], calling: Calling, *, watch: bool = False
    ) -> Reply:
        seconds = min(self._seconds * len(answers), _MOST_SECONDS)
        try:
            (reply,) = self._send([Request(task, answers, calling)], seconds, watch=watch)
        except TimeoutError:
            # A built-in verifier waits for nothing but its answer.
            return timed_out(self.name, seconds, len(answers), None if self.name in BUILT_IN else "possible")
        except ChildProcessError as error:
            return Reply([Score(None, False, "error", f"{self.name}: {error}")] * len(answers), [])
        assert reply
        return reply

    @property
    def may_overlap(self) -> bool:
        """Whether `together` is of use, and gives what one call after another would."""
        return self._may_overlap and not self.obstacle

    def together(self, requests: Sequence[Request], width: int) -> list[Reply | None]:
        """Make up to `width` calls at once. None is for a call that was not made, or whose reply may not be used."""
        seconds = min(self._seconds * (1 + sum(len(each.answers) for each in requests)), _MOST_SECONDS)
        try:
            replies = self._send(requests, seconds, width=width, seconds=self._seconds)
        except (TimeoutError, ChildProcessError):
            # Which call was at fault shows when each is made alone.
            return [timed_out(self.name, seconds, len(each.answers), "possible") for each in requests]
        if self.obstacle:
            # Until these calls, the function was as it had been loaded, so loading it again undoes them.
            self.restart()
            return [None] * len(requests)
        if any(score and score.status == "timeout" for reply in replies if reply for score in reply.scores):
            self.restart()
        return replies

    def _send(self, requests: Sequence[Request], limit: float, **how: object) -> list[Reply | None]:
        calls = [(dict(task), answers, calling) for task, answers, calling in requests]
        with self._lock:
            if not self._stop.alive:
                self._refuse_changed_files()
                self._start()
            found = self._ask({"calls": calls, **how}, limit)
        replies = [fields and _as_reply(*fields) for fields in found["replies"]]
        if found.get("has_connected"):
            self.is_networked = True
            self.has_reached_server |= any(reply and not is_disturbed(reply) for reply in replies)
        self.has_slept |= found.get("has_slept", False)
        self._may_overlap = found.get("may_overlap", False)
        if found.get("obstacle") and not self.obstacle:
            self.obstacle = found["obstacle"]
            logger.info(
                "%s waits, but is called one at a time, since it %s. If its calls cannot affect one another, "
                "set its attribute `concurrent` to True.",
                self.name,
                self.obstacle,
            )
        return replies

    def _refuse_changed_files(self) -> None:
        # The working folder belongs to all threads, so it is left alone where there is no file to check.
        if self._pins:
            with contextlib.chdir(self._home):
                if pin_verifier(self._entry) != self._pins:
                    raise RunError(f"{self.name}: has changed during the run. Put it back, and run it again.")

    def restart(self) -> None:
        """Have the next call start from a fresh import, in case an answer has damaged the module's state."""
        with self._lock:
            self._stop()

    def _start(self) -> None:
        self._process = ChildProcess(
            [sys.executable, "-P", "-B", "-m", "verigrad.envs.rewards.worker"],
            grace_seconds=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            cwd=self._home,
            # So that a function which iterates over a set gives the same reward after a resume.
            env={"PYTHONHASHSEED": "0", **os.environ},
        )
        assert self._process.stderr
        self._printed = OutputForwarder(self._process.stderr)
        self._stop = weakref.finalize(self, _kill, self._process, self._printed)
        settings = {"name": self.name, "options": self._options, "rounds": self._rounds, "secrets": known_secrets()}
        try:
            reply = self._ask(settings, START_SECONDS)
        except (TimeoutError, ChildProcessError) as error:
            raise InputError(f"{self._entry.name}: does not load: {error}") from error
        if "refusal" in reply:
            self._stop()
            raise InputError(reply["refusal"])
        self.takes_groups: bool = reply["takes_groups"]
        # The function's parameters, and whether each is required.
        self.parameters: dict[str, bool] = reply["parameters"]
        self.literals: list[str] = reply["literals"]

    def _ask(self, request: object, seconds: float) -> Any:
        assert self._process.stdin
        assert self._process.stdout
        try:
            with contextlib.suppress(BrokenPipeError):
                self._process.stdin.write(json.dumps(request, default=str).encode() + b"\n")
                self._process.stdin.flush()
            self._wait_for(self._process.stdout, seconds)
            line = self._process.stdout.readline()
            if not line.endswith(b"\n"):
                raise ChildProcessError(f"its process ended with status {self._process.wait()}.")
        except BaseException:
            # Also on Ctrl-C, after which a late reply would be taken for the next answer's.
            self._stop()
            raise
        reply = json.loads(line)
        for secret in reply.get("secrets", ()):
            remember(secret)
        self._printed.forward()
        if "files" in reply:
            file_use.report(reply["files"])
        return reply

    def _wait_for(self, reply: IO[bytes], seconds: float) -> None:
        """Wait for the reply, and pass on what the process prints meanwhile, or a full pipe would hold it up."""
        deadline = time.monotonic() + seconds
        pipes = [reply.fileno(), self._printed.pipe.fileno()]
        while reply.fileno() not in wait(pipes, deadline - time.monotonic()):
            if time.monotonic() >= deadline:
                raise TimeoutError(f"it took more than {seconds:g} seconds.")
            if not self._printed.forward():
                pipes = [reply.fileno()]


def _as_reply(scores: list[Any], read: list[str], met_wrong_type: bool, caught: Any, logged: list[Any]) -> Reply:
    given = [fields and Score(*fields) for fields in scores]
    return Reply(given, read, met_wrong_type, caught and Score(*caught), [Logged(*fields) for fields in logged])


def _kill(process: ChildProcess, printed: OutputForwarder) -> None:
    with contextlib.suppress(BrokenPipeError), process:
        process.stop()
        printed.forward(is_last=True)


def pin_verifier(entry: VerifierEntry) -> dict[str, str]:
    """The hashes of the files that a verifier is made of, by path."""
    # A variable that is not set is refused now, before anything is written.
    options_of(entry)
    if names_function(entry.name):
        return {str(file_of(entry.name)): pin_code(entry.name)}
    if entry.name == "json" and isinstance(schema := entry.options.get("schema"), str):
        try:
            return {schema: hash_file(Path(schema)).hex()}
        except OSError as error:
            raise InputError(f"{schema}: cannot be read: {error.strerror}.") from error
    return {}
