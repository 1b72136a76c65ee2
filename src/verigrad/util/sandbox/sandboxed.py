"""One Python process in a sandbox, and the pipes to it."""

import contextlib
import functools
import json
import marshal
import math
import os
import select
import shutil
import signal
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import CodeType
from typing import Self

from verigrad.util.errors import RunError
from verigrad.util.sandbox.mounts import SCRATCH, mount_arguments, this_python
from verigrad.util.sandbox.seccomp import seccomp_filter

MIB = 2**20
_WATCH_SECONDS = 0.05
_MOST_THREADS = 64
_MOST_FILES = 10_000
# The wall clock, as a multiple of the processor time. It is reached only with less than that share of one core.
_WALL_CLOCK_FACTOR = 100
_ISOLATION = "--unshare-all --unshare-user --cap-drop ALL --new-session --die-with-parent --hostname sandbox".split()
# Python needs these to start, and drops them. With one hash seed, a set has the same order in every run.
_VARIABLES = {"PYTHONHASHSEED": "0", "MALLOC_ARENA_MAX": "1"}
# What runs first inside. Only our own compiled code is unmarshalled, and only on the way in.
_BOOTSTRAP = """
import builtins, marshal, os, resource, sys
limits, program = marshal.loads(sys.stdin.buffer.read(int(sys.stdin.buffer.readline())))
for name, most in limits.items():
    kind = getattr(resource, name)
    inherited = resource.getrlimit(kind)[1]
    most = most if inherited < 0 else min(most, inherited)
    resource.setrlimit(kind, (most, most))
os.environ.clear()
builtins.exit = builtins.quit = sys.exit
os.write(1, b"ready\\n")
exec(program, {"__name__": "__main__"})
"""


@dataclass(frozen=True)
class Limits:
    # Of processor time. The process may also sleep for this long.
    seconds: float = 10
    memory_bytes: int = 1024 * MIB
    # Of all that it prints, and of one line that it sends.
    output_bytes: int = 16 * MIB
    scratch_bytes: int = 64 * MIB


class StoppedError(Exception):
    """The process has ended or has passed a limit. The message says which, in words that follow "The program"."""


class Sandbox:
    """Runs one of our own programs, which is then sent the untrusted code. Leaving the `with` block ends it.

    The program is a file that imports only the standard library. Use a sandbox in the thread that made it.
    """

    def __init__(self, program: Path, limits: Limits) -> None:
        self.limits = limits
        # What has come on its standard output and has not been received, and all of its standard error.
        self.output, self.errors = bytearray(), bytearray()
        self._waited = self._slept = 0.0
        self._is_ready = False
        self._start()
        assert self._process.stdin
        assert self._process.stdout
        assert self._process.stderr
        self._input = self._process.stdin.fileno()
        self._open = {self._process.stdout.fileno(): self.output, self._process.stderr.fileno(): self.errors}
        os.set_blocking(self._input, False)
        first = marshal.dumps((_resource_limits(limits), _compiled(program)))
        self._unsent = bytearray(b"%d\n%b" % (len(first), first))
        self._write()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._process:
            if self._process.poll() is None:
                # bubblewrap ends once it has seen the process go, so nothing is left after the wait.
                with contextlib.suppress(ProcessLookupError):
                    os.kill(self._pid or self._process.pid, signal.SIGKILL)

    def send(self, line: bytes) -> None:
        """Send a line to its standard input. This never waits."""
        self._unsent += line + b"\n"
        self._write()

    def receive(self) -> bytes:
        """The next line of its standard output."""
        self._wait_until_ready()
        line = self._next_line()
        if line is None:
            raise StoppedError(f"exited with status {self.wait()}")
        return line

    def wait(self) -> int:
        """Wait for it to end by itself, and return its exit status."""
        self._wait_until_ready()
        # bubblewrap holds the pipes too, so they close only when it ends.
        self._exchange(lambda: False)
        status = self._process.wait()
        if status == 128 + signal.SIGKILL:
            raise StoppedError(f"was stopped after {math.ceil(self.limits.seconds)} s of processor time")
        return status

    def _start(self) -> None:
        bubblewrap = shutil.which("bwrap")
        if not bubblewrap:
            raise RunError("bubblewrap's `bwrap` is not on the PATH")
        python = this_python()
        private = (Path.cwd(), Path(os.path.expanduser("~")).resolve())  # noqa: PTH111 - `Path.home` may raise
        rules = seccomp_filter()
        rules_out, rules_in = os.pipe()
        os.write(rules_in, rules)
        os.close(rules_in)
        info_out, info_in = os.pipe()
        command = [bubblewrap, *_ISOLATION, *mount_arguments(python, private, self.limits.scratch_bytes)]
        # Otherwise bubblewrap adds a first process that it never waits for, and in a container those pile up.
        command += ["--as-pid-1", "--seccomp", str(rules_out), "--info-fd", str(info_in)]
        command += [str(python.executable), "-S", "-s", "-P", "-B", "-X", "utf8", "-c", _BOOTSTRAP]
        with os.fdopen(info_out, "rb") as info:
            try:
                pipe = subprocess.PIPE
                self._process = subprocess.Popen(
                    command, 0, stdin=pipe, stdout=pipe, stderr=pipe, env=_VARIABLES, pass_fds=(rules_out, info_in)
                )
            except OSError as error:
                raise RunError(f"{bubblewrap} cannot be started: {error.strerror}") from error
            finally:
                os.close(rules_out)
                os.close(info_in)
            # It writes nothing if it is denied its namespaces.
            self._pid: int | None = json.loads(info.read() or "{}").get("child-pid")

    def _wait_until_ready(self) -> None:
        """Raise a `RunError` if the sandbox itself has failed, for which the code must not be blamed."""
        if self._is_ready:
            return
        try:
            self._is_ready = self._next_line() == b"ready"
        except StoppedError as error:
            raise RunError(f"the sandbox did not start: it {error}") from error
        if not self._is_ready:
            raise RunError(f"the sandbox did not start: {self.errors.decode(errors='replace').strip()[-500:]}")

    def _next_line(self) -> bytes | None:
        self._exchange(lambda: b"\n" in self.output)
        end = self.output.find(b"\n")
        if end < 0:
            return None
        line = bytes(self.output[:end])
        del self.output[: end + 1]
        return line

    def _exchange(self, is_done: Callable[[], bool]) -> None:
        """Write and read until `is_done`, or until the process has ended."""
        watched = time.monotonic()
        while self._open and not is_done():
            pipes = select.poll()
            for pipe in self._open:
                pipes.register(pipe, select.POLLIN)
            if self._unsent:
                pipes.register(self._input, select.POLLOUT)
            events = pipes.poll(1000 * _WATCH_SECONDS)
            for pipe, _ in events:
                if pipe == self._input:
                    self._write()
                elif data := os.read(pipe, 2**16):
                    self._open[pipe] += data
                else:
                    del self._open[pipe]
            if len(self.output) + len(self.errors) > self.limits.output_bytes:
                raise StoppedError(f"was stopped after {self.limits.output_bytes:,} bytes of output")
            if time.monotonic() - watched >= _WATCH_SECONDS:
                self._watch(is_silent=not events)
                watched = time.monotonic()

    def _write(self) -> None:
        try:
            del self._unsent[: os.write(self._input, self._unsent)]
        except BlockingIOError:
            pass
        except BrokenPipeError:
            self._unsent.clear()

    def _watch(self, *, is_silent: bool) -> None:
        """Enforce what the kernel's limits do not. Time is counted in looks, so a suspended run loses none."""
        self._waited += _WATCH_SECONDS
        if self._waited > _WALL_CLOCK_FACTOR * self.limits.seconds:
            raise StoppedError(f"was stopped after {_WALL_CLOCK_FACTOR * self.limits.seconds:g} s")
        if not self._is_ready:
            return
        # The process or a thread may end at any moment.
        with contextlib.suppress(OSError):
            threads = list(Path(f"/proc/{self._pid}/task").iterdir())
            if len(threads) > _MOST_THREADS:
                raise StoppedError(f"was stopped for starting more than {_MOST_THREADS} threads")
            # A thread that waits for the processor or the disk is not asleep, so a busy machine adds nothing here.
            states = {(thread / "stat").read_bytes().rpartition(b") ")[2][:1] for thread in threads}
            if is_silent and states.isdisjoint((b"R", b"D")):
                self._slept += _WATCH_SECONDS
            if self._slept > self.limits.seconds:
                raise StoppedError(f"was stopped after waiting for {self.limits.seconds:g} s")
            scratch = os.statvfs(f"/proc/{self._pid}/root{SCRATCH}")
            if scratch.f_files - scratch.f_ffree > _MOST_FILES:
                raise StoppedError(f"was stopped for making more than {_MOST_FILES:,} files")


def _resource_limits(limits: Limits) -> dict[str, int]:
    return {
        "RLIMIT_CPU": math.ceil(limits.seconds),
        "RLIMIT_AS": limits.memory_bytes,
        "RLIMIT_FSIZE": limits.scratch_bytes,
        "RLIMIT_NOFILE": 64,
        # At 1, no dump is handed to a program of the machine's either, as it would be at 0.
        "RLIMIT_CORE": 1,
    }


@functools.cache
def _compiled(program: Path) -> CodeType:
    return compile(program.read_bytes(), program.name, "exec", dont_inherit=True, optimize=0)
