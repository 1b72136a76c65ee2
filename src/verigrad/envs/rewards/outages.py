"""Notice a reward function's errors and its use of the network, and tell from them whether it is down."""

import contextlib
import contextvars
import errno
import re
import socket
import sys
import threading
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any

from verigrad.envs.rewards.protocol import Outage

# Libraries raise and catch many exceptions in the ordinary course. Text that was evaluated has no file.
NOT_THE_USERS = (sys.prefix, sys.base_prefix, str(Path(__file__).parents[2]), "<")
# No access, no credit, too many requests, and a gateway with nothing behind it.
_STATUSES_OF_AN_OUTAGE = (401, 402, 407, 429, 502, 503, 529)
# One answer can cause these too, by crashing or stalling the server's handler.
_DROPPED = re.compile(
    "ConnectionReset|ConnectionAborted|BrokenPipe|Disconnected|RemoteProtocol|ReadError|IncompleteRead"
)
_STALLED = re.compile("(?<!Connect)Timeout")
_UNREACHABLE = re.compile("Connect|RateLimit|Unavailable")


def outage_behind(error: BaseException) -> Outage:
    """Whether an error shows an outage. HTTP clients are known by their classes' names, and never imported."""
    is_of_the_setup = isinstance(error, OSError | ImportError | NameError) and not _is_in_answer(error)
    return network_outage_behind(error) or ("possible" if is_of_the_setup else None)


def network_outage_behind(error: BaseException) -> Outage:
    if _is_in_answer(error):
        return None
    chain = [error]
    for each in chain:
        inner = [each.__cause__, each.__context__, *getattr(each, "exceptions", ())]
        chain += [cause for cause in inner if isinstance(cause, BaseException) and cause not in chain]
    names = " ".join(type(each).__name__ for each in chain)
    statuses = [status for each in chain if (status := _http_status(each))]
    if any(status in _STATUSES_OF_AN_OUTAGE for status in statuses) or any(map(_has_no_route, chain)):
        return "sure"
    if statuses or _DROPPED.search(names) or _STALLED.search(names):
        return "possible"
    return "sure" if _UNREACHABLE.search(names) else None


def _http_status(error: BaseException) -> int | None:
    holders = (error, getattr(error, "response", None))
    statuses = (getattr(holder, name, None) for holder in holders for name in ("status_code", "status"))
    return next((status for status in statuses if isinstance(status, int) and 400 <= status < 600), None)


def _has_no_route(error: BaseException) -> bool:
    unreachable = (errno.ECONNREFUSED, errno.ENETUNREACH, errno.EHOSTUNREACH)
    return isinstance(error, socket.gaierror) or (isinstance(error, OSError) and error.errno in unreachable)


def _is_in_answer(error: BaseException) -> bool:
    """Whether it was raised by text that the function evaluated, which has no file."""
    files = (frame.filename for frame in traceback.extract_tb(error.__traceback__))
    return any(file.startswith("<") and not file.startswith("<frozen") for file in files)


class NetworkUse:
    """How often this process has tried to reach a server."""

    def __init__(self) -> None:
        self.attempts = 0
        sys.addaudithook(self._note)

    def _note(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "socket.getaddrinfo" or (event == "socket.connect" and arguments[0].family != socket.AF_UNIX):
            self.attempts += 1


# While calls overlap: each one's own exceptions, and those from threads that cannot be traced to one of them.
_of_the_call: contextvars.ContextVar[list[BaseException]] = contextvars.ContextVar("raised")
_of_any_call: list[BaseException] | None = None


@contextlib.contextmanager
def noting_exceptions(raised: list[BaseException], *, of_several_calls: bool = False) -> Iterator[None]:
    """Add each exception that passes through the user's own code, caught or not. It slows every call down.

    Inside a block `of_several_calls`, each thread may open one for its own call.
    """
    global _of_any_call
    if (shared := _of_any_call) is not None:
        _of_the_call.set(raised)
        earlier = len(shared)
        try:
            yield
        finally:
            raised += shared[earlier:]
        return

    def in_frame(frame: FrameType, event: str, argument: Any) -> Any:
        if event == "exception":
            _of_the_call.get(raised).append(argument[1])
        return in_frame

    def on_call(frame: FrameType, event: str, argument: Any) -> Any:
        # Most frames are a library's. Reading `f_code` is audited, which would cost each of them three hooks.
        if (frame.f_globals.get("__file__") or "").startswith(NOT_THE_USERS):
            return None
        frame.f_trace_lines = False
        return None if frame.f_code.co_filename.startswith(NOT_THE_USERS) else in_frame

    before = sys.gettrace()
    sys.settrace(on_call)
    threading.settrace(on_call)
    _of_any_call = raised if of_several_calls else None
    try:
        yield
    finally:
        _of_any_call = None
        sys.settrace(before)
        threading.settrace(before)
