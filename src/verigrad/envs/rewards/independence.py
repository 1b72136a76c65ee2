"""Watch a reward function, in its process, to find whether its calls may overlap without any score changing."""

import asyncio
import contextlib
import functools
import operator
import os
import re
import resource
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from verigrad.envs.rewards.outages import NOT_THE_USERS
from verigrad.envs.rewards.reachable import Reachable

_STARTS_A_PROGRAM = {"subprocess.Popen", "os.system", "os.fork", "os.forkpty", "os.posix_spawn", "os.exec"}
_EVENTS = {*_STARTS_A_PROGRAM, "open", "os.chdir", "os.rename", "sqlite3.connect", "socket.connect"}
# What these do is not the function's own doing: `asyncio.run` sets a handler for Ctrl-C, and HTTP clients ask
# `platform`, which runs a program, for their user agent.
_SETTING_UP = {"importlib._bootstrap", "platform"}
_SEEDS = re.compile(r"(?:\b|_)seed(?:_everything)?\(")
# A function that is seen neither to sleep nor to connect counts as waiting after so many calls that took so many
# seconds, and computed for at most this share of them.
_IDLE_CALLS, _IDLE_SECONDS, _IDLE_SHARE = 2, 0.05, 0.02
# Calls that compute for longer would hold each other up, and could trip time limits of the function's own.
_BUSY_SECONDS = 0.1


class _Usage(NamedTuple):
    seconds: float
    processor_seconds: float
    blocks: int

    @classmethod
    def now(cls) -> "_Usage":
        usage = resource.getrusage(resource.RUSAGE_SELF)
        return cls(time.monotonic(), usage.ru_utime + usage.ru_stime, usage.ru_nvcsw)


class Independence:
    """Calls may overlap if they wait, and nothing shows that one could affect another.

    Make this before the function's file is run, which may import `sleep` or `alarm` by name. It lasts for the process.
    """

    def __init__(self) -> None:
        # What the function does that makes its calls go one at a time, for good.
        self.obstacle: str | None = None
        self.has_slept = False
        # While calls overlap, what would be an obstacle is stopped before it takes effect.
        self.are_overlapping = False
        self._has_connected = self._is_calling = self._has_looked = self._is_still_loading = False
        self._calls = self._idle_calls = self._busy_calls = 0
        self._stated: bool | None = None
        self._read: set[str] = set()
        self._appended: set[str] = set()
        for name in ("signal", "alarm", "setitimer"):
            _before(signal, name, lambda: self._meet("uses signals"))
        for module in (time, asyncio):
            _before(module, "sleep", self._note_sleep)
        sys.addaudithook(self._note)

    def watch(self, function: object, source: str, stated: bool | None) -> None:
        """Begin with the function as it was loaded. `stated` is its attribute `concurrent`, which decides."""
        self._function, self._stated = function, stated
        if stated is None:
            self._as_loaded = self._state()
            if _SEEDS.search(source):
                self.obstacle = "seeds a random generator"

    @property
    def waits(self) -> bool:
        return self.has_slept or self._has_connected or self._idle_calls >= _IDLE_CALLS

    @property
    def may_overlap(self) -> bool:
        if self._stated is not None:
            return self._stated
        is_busy = 2 * self._busy_calls >= self._calls
        return self.waits and not (self.obstacle or self._is_still_loading or is_busy)

    @contextlib.contextmanager
    def calling(self) -> Iterator[None]:
        """Around one call, or several that overlap."""
        self._is_calling, self._has_looked = self._stated is None, False
        before = _Usage.now()
        try:
            yield
        finally:
            if not self.are_overlapping:
                self._count(_Usage(*map(operator.sub, _Usage.now(), before)))
            self._is_calling = self.are_overlapping = False
            if self.waits:
                self._look()

    def _count(self, call: _Usage) -> None:
        # The first call may import a library.
        self._busy_calls += bool(self._calls) and call.processor_seconds > _BUSY_SECONDS
        self._calls += 1
        # A process that only queues for a core is idle too, but has not blocked.
        has_waited = call.blocks > 0 and call.seconds > _IDLE_SECONDS
        self._idle_calls += has_waited and call.processor_seconds < _IDLE_SHARE * call.seconds

    def _state(self) -> list[object]:
        try:
            reachable = Reachable(self._function)
        except Exception:
            # As when another thread changes a dictionary meanwhile.
            self.obstacle = self.obstacle or "keeps state between calls"
            return []
        self.obstacle = self.obstacle or reachable.doubt
        self._is_still_loading = reachable.is_still_loading
        return [reachable.data, sys.stdin, sys.stdout, sys.stderr, dict(os.environ)]

    def _look(self) -> None:
        if self._stated is None and not self.obstacle and self._state() != self._as_loaded:
            self.obstacle = self.obstacle or "keeps state between calls"

    def _note_wait(self) -> None:
        """What a call changes and puts back before it returns shows only while it waits."""
        if self._is_calling and not self._has_looked:
            self._has_looked = True
            self._look()

    def _note_sleep(self) -> None:
        # Above this method and the wrapper of `sleep`.
        if not sys._getframe(2).f_code.co_filename.startswith(NOT_THE_USERS):
            self.has_slept = True
            self._note_wait()

    def _note(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event not in _EVENTS or not self._is_calling:
            return
        if event == "socket.connect":
            self._has_connected = True
            self._note_wait()
        elif event == "open":
            self._note_open(arguments[0], arguments[2])
        elif event in _STARTS_A_PROGRAM:
            self._meet("starts programs, which would compete for the cores")
        else:
            self._meet("changes its folder" if event == "os.chdir" else "may write to files that its calls share")

    def _note_open(self, file: object, flags: int) -> None:
        """A log that is only added to is harmless, and so is a temporary file, which is made exclusively."""
        if not isinstance(file, str | bytes | os.PathLike) or flags & os.O_EXCL:
            return
        name = os.fsdecode(file)
        if not flags & os.O_WRONLY:
            self._read.add(name)
        if flags & os.O_APPEND:
            self._appended.add(name)
        is_written = flags & (os.O_WRONLY | os.O_RDWR) and not flags & os.O_APPEND
        is_read_back = name in self._read and name in self._appended
        if is_read_back or (is_written and name != os.devnull and not Path(name).is_dir()):
            self._meet("may write to files that its calls share")

    def _meet(self, obstacle: str) -> None:
        if not self._is_calling or (self.obstacle and not self.are_overlapping):
            return
        callers = [frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe())]
        nearest = next((name for name in callers if name != __name__), None)
        if nearest == "asyncio.runners" or not _SETTING_UP.isdisjoint(callers):
            return
        self.obstacle = self.obstacle or obstacle
        if self.are_overlapping:
            raise RuntimeError(f"This call is made again alone, since it {obstacle}.")


def _before(module: object, name: str, note: Callable[[], None]) -> None:
    """Have `note` called before a function of the standard library that raises no audit event."""
    function = getattr(module, name)

    @functools.wraps(function)
    def noted(*given: Any, **named: Any) -> Any:
        note()
        return function(*given, **named)

    setattr(module, name, noted)
