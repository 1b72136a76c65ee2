"""Run a verifier in a process of its own, which is killed if it takes too long."""

import contextlib
import json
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
from verigrad.envs.rewards.protocol import Calling, Outage, Reply, Score
from verigrad.problems.verifiers import BUILT_IN
from verigrad.problems.verifiers.verdict import Answer
from verigrad.util.errors import InputError, RunError
from verigrad.util.hashing import hash_file
from verigrad.util.processes import ChildProcess
from verigrad.util.redaction import known_secrets, redact, remember
from verigrad.util.user_code import file_of, file_use, names_function, pin_code

# More than a pipe holds, so one read empties it.
_MOST_BYTES = 2**20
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
        self._entry = entry
        self._seconds = seconds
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
        request = {"task": dict(task), "answers": answers, "calling": calling, "watch": watch}
        with self._lock:
            if not self._stop.alive:
                with contextlib.chdir(self._home):
                    if pin_verifier(self._entry) != self._pins:
                        raise RunError(f"{self.name}: has changed during the run. Put it back, and run it again.")
                self._start()
            try:
                found = self._ask(request, seconds)
            except TimeoutError:
                feedback = f"{self.name} was stopped after {seconds:g} seconds."
                # A built-in verifier waits for nothing but its answer.
                outage: Outage = None if self.name in BUILT_IN else "possible"
                return Reply([Score(None, False, "timeout", feedback, outage=outage)] * len(answers), [])
            except ChildProcessError as error:
                return Reply([Score(None, False, "error", f"{self.name}: {error}")] * len(answers), [])
        scores, read, met_wrong_type, caught = found["reply"]
        reply = Reply([fields and Score(*fields) for fields in scores], read, met_wrong_type, caught and Score(*caught))
        if found["has_connected"]:
            self.is_networked = True
            self.has_reached_server |= not any(score and score.outage for score in (reply.caught, *reply.scores))
        return reply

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
        self._printed = _OutputForwarder(self._process.stderr)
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


class _OutputForwarder:
    """Passes on what the process prints, without keys. An unfinished line waits, since it may end in half a key."""

    def __init__(self, pipe: IO[bytes]) -> None:
        self.pipe, self._unfinished = pipe, b""
        os.set_blocking(pipe.fileno(), False)

    def forward(self, *, is_last: bool = False) -> bool:
        """Write what has come to standard error, without waiting. Returns whether more can come."""
        try:
            new = os.read(self.pipe.fileno(), _MOST_BYTES)
        except BlockingIOError:
            new = None
        data = self._unfinished + (new or b"")
        end = len(data) if is_last or len(data) > _MOST_BYTES else max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        self._unfinished = data[end:]
        if end:
            with contextlib.suppress(OSError), open(2, "wb", closefd=False) as stderr:
                stderr.write(redact(data[:end].decode(errors="backslashreplace")).encode())
        return new != b""


def _kill(process: ChildProcess, printed: _OutputForwarder) -> None:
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
