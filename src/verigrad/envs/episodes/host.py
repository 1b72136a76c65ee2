"""Start the process that holds a pipeline's tools and environments, and talk to the forks that it makes."""

import contextlib
import functools
import json
import os
import resource
import select
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, NamedTuple

import psutil

from verigrad.config.text_settings import TextSettings
from verigrad.util.errors import InputError, RunError
from verigrad.util.output_forwarder import OutputForwarder
from verigrad.util.processes import ChildProcess
from verigrad.util.redaction import known_secrets, remember
from verigrad.util.user_code import file_use, names_function, pin_code

# A user's file may load a model of its own.
START_SECONDS = 600
# A fork stops a late call itself. It is killed if it has not done so this much later.
GRACE_SECONDS = 3.0
_WANTED_DESCRIPTORS = 8192

_reporting = threading.Lock()


class CallError(Exception):
    """A request has failed. The message is for the user, and `for_model` leaves out the place."""

    def __init__(self, message: str, for_model: str | None = None, *, is_late: bool = False) -> None:
        super().__init__(message)
        self.for_model = for_model or message
        self.is_late = is_late


class Named(NamedTuple):
    """What a host loads. `sources` are the text environments."""

    tools: tuple[str, ...] = ()
    environment: str | None = None
    sources: tuple[str, ...] = ()

    @classmethod
    def of(cls, config: TextSettings) -> "Named":
        return cls(tuple(config.episodes.tools), config.episodes.environment, config.text_environments)

    @property
    def references(self) -> list[str]:
        """Those that are in users' files."""
        return [name for name in (*self.tools, self.environment or "", *self.sources) if names_function(name)]


class About(NamedTuple):
    """What a host found when it loaded its files."""

    # The names, in TRL's order.
    tools: list[str]
    gives_reward: bool
    # The names that the `reset` of `episodes.environment` may take from a row.
    reset_reads: list[str]
    # The environments that take a level.
    with_levels: list[str]


class Fork:
    """A process that serves one episode. One thread at a time may use it."""

    def __init__(self, connection: socket.socket) -> None:
        self.is_alive = True
        # Of all its requests so far.
        self.files_read: set[str] = set()
        self._connection = connection
        connection.settimeout(START_SECONDS)
        self._lines = connection.makefile("rb")
        self._poll = select.poll()
        self._poll.register(connection, select.POLLIN)
        self._pid: int | None = None

    def ask(self, method: str, seconds: float, **arguments: Any) -> Any:
        """Call a method of its `Instance`. After a `CallError`, `is_alive` says whether it can be asked again."""
        late = f"It was stopped after {seconds:g} seconds."
        request = json.dumps({"method": method, "seconds": seconds, "arguments": arguments}, default=str)
        try:
            # The clock starts once the process is there, so waiting for it never times a call out.
            self._pid = self._pid or _read(self._lines)
            if self._connection.gettimeout() != seconds + GRACE_SECONDS:
                self._connection.settimeout(seconds + GRACE_SECONDS)
            self._connection.sendall(request.encode() + b"\n")
            reply = _read(self._lines)
        except TimeoutError:
            self.kill()
            self.close()
            raise CallError(late, is_late=True) from None
        except (OSError, EOFError):
            self.close()
            raise CallError("Its process ended.") from None
        except BaseException:
            # Such as Ctrl-C, after which a late reply would be taken for the next request's.
            self.kill()
            self.close()
            raise
        self.files_read.update(reply["files"].get("read", ()))
        _report(reply["files"])
        if "is_late" in reply:
            raise CallError(late, is_late=True)
        if "error" in reply:
            raise CallError(reply["failure"], reply["error"])
        return reply["value"]

    @property
    def has_ended(self) -> bool:
        """Whether it is closed, or has ended while nothing was asked of it. It only ever speaks when it is asked."""
        if self.is_alive and self._pid and self._poll.poll(0):
            self.close()
        return not self.is_alive

    def close(self) -> None:
        """The process ends when it sees its socket close."""
        self.is_alive = False
        self._lines.close()
        self._connection.close()

    def kill(self) -> None:
        """End it, with what it has started. Another thread may do this, to free the one that waits for a reply."""
        if self._pid and self.is_alive:
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(self._pid)
                # It goes first, or a tool that waits for a program would return when that is killed.
                for each in [process, *process.children(recursive=True)]:
                    with contextlib.suppress(psutil.Error):
                        each.kill()
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)


class Host:
    """Starts its process when that is first needed, and again if it has ended. Any thread may use it."""

    def __init__(self, named: Named, home: Path, pins: tuple[str, ...]) -> None:
        self.named = named
        self._home = home
        self._pins = pins
        self._lock = threading.RLock()
        self._process: ChildProcess | None = None
        self._stop: Callable[[], object] = lambda: None
        self._about: About | None = None
        # The files that the import read, each with its time then.
        self._imported: dict[str, int] = {}
        self._forks: weakref.WeakSet[Fork] = weakref.WeakSet()
        self._peeking = threading.Lock()
        self._peeker: Fork | None = None

    @property
    def about(self) -> About:
        if self._about:
            return self._about
        with self._lock:
            return self._about or self._start()

    @functools.cached_property
    def schemas(self) -> list[dict[str, Any]]:
        if not self.about.tools:
            return []
        with contextlib.closing(self.fork()) as fork:
            try:
                return list(fork.ask("schemas", START_SECONDS))
            except CallError as error:
                raise InputError(str(error)) from error

    def report_imported_files(self) -> None:
        """Tell the run what the import read, which may have been before the run was listening."""
        _report({"read": list(self._imported), "made": [], "rewritten": [], "changed": []})

    def fork(self) -> Fork:
        """A new process, which is as the import left it."""
        with self._lock:
            if not self._process or self._process.returncode is not None:
                self._start()
            ours, theirs = socket.socketpair()
            # If the host has only just ended, the first request fails, and the next fork starts it again.
            with theirs, contextlib.suppress(OSError):
                socket.send_fds(self._control, [b"f"], [theirs.fileno()])
            fork = Fork(ours)
            self._forks.add(fork)
            return fork

    def peek(self, seconds: float, **start: Any) -> dict[str, Any]:
        """How an episode would open. One fork serves all, as drawing a hold-out takes thousands of resets."""
        with self._peeking:
            if not self._peeker or self._peeker.has_ended:
                self._peeker = self.fork()
            try:
                return dict(self._peeker.ask("peek", seconds, **start))
            except CallError:
                self._peeker.close()
                raise

    def forget_stale_files(self) -> None:
        """Have the next use start afresh what has read a file that has changed since, unless episodes are under way."""
        with self._peeking:
            if self._peeker and self._peeker.files_read:
                self._peeker.close()
        if any(file_use.changed_at(name) != then for name, then in self._imported.items()):
            self.stop_if_idle()

    def stop_if_idle(self) -> None:
        with self._peeking, self._lock:
            idle = {self._peeker} if self._peeker else set()
            if self._process and not any(fork.is_alive for fork in set(self._forks) - idle):
                for fork in idle:
                    fork.close()
                self._stop()
                self._process = None

    def _start(self) -> About:
        # Not by changing the folder, which other threads share.
        for reference, pin in zip(self.named.references, self._pins, strict=True):
            if pin_code(str(self._home / reference)) != pin:
                raise RunError(f"{reference}: has changed during the run. Put it back, and run it again.")
        self._stop()
        _allow_many_descriptors()
        self._process = None
        self._control, theirs = socket.socketpair()
        with theirs:
            process = ChildProcess(
                [sys.executable, "-P", "-B", "-m", "verigrad.envs.episodes.fork_server"],
                grace_seconds=0,
                stdin=theirs,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                cwd=self._home,
                # So that code which iterates over a set does the same after a resume.
                env={"PYTHONHASHSEED": "0", **os.environ},
            )
        assert process.stdout
        forwarder = threading.Thread(target=OutputForwarder(process.stdout).forward_until_closed, daemon=True)
        forwarder.start()
        self._stop = weakref.finalize(self, _end, process, self._control, forwarder)
        try:
            reply = self._load()
        except BaseException:
            self._stop()
            raise
        for secret in reply["secrets"]:
            remember(secret)
        _report(reply["files"])
        self._imported = {name: file_use.changed_at(name) for name in reply["files"]["read"]}
        self._process = process
        self._about = About(**reply["about"])
        return self._about

    def _load(self) -> Any:
        settings = {"parts": self.named._asdict(), "secrets": known_secrets()}
        names = ", ".join(self.named.references) or "episodes.tools"
        try:
            self._control.settimeout(START_SECONDS)
            self._control.sendall(json.dumps(settings).encode() + b"\n")
            with self._control.makefile("rb") as lines:
                reply = _read(lines)
        except TimeoutError:
            raise InputError(f"{names}: does not load: it took more than {START_SECONDS} seconds.") from None
        except (OSError, EOFError):
            raise InputError(f"{names}: does not load: its process ended.") from None
        if "refusal" in reply:
            raise InputError(reply["refusal"])
        return reply


def host_of(named: Named) -> Host:
    """The host of these files as they are now. Drawing tasks and playing episodes share it."""
    host = _host(named, Path.cwd(), tuple(map(pin_code, named.references)))
    host.forget_stale_files()
    return host


_host = functools.lru_cache(maxsize=4)(Host)


def _read(lines: IO[bytes]) -> Any:
    line = lines.readline()
    if not line.endswith(b"\n"):
        raise EOFError
    return json.loads(line)


def _report(use: file_use.FileUse) -> None:
    if any(use.values()):
        with _reporting:
            file_use.report(use)


def _end(process: ChildProcess, control: socket.socket, forwarder: threading.Thread) -> None:
    control.close()
    process.stop()
    # A program that has left the host's session may hold the pipe open for ever.
    if forwarder is not threading.current_thread():
        forwarder.join(1)


def _allow_many_descriptors() -> None:
    """Each episode under way holds a socket, and a system may allow as few as 256 by default."""
    allowed, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _WANTED_DESCRIPTORS if most == resource.RLIM_INFINITY else min(_WANTED_DESCRIPTORS, most)
    if allowed != resource.RLIM_INFINITY and allowed < wanted:
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, most))
