"""Notice what a reward function does besides returning: the errors that it catches, and any use of the network."""

import contextlib
import socket
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any

# Libraries raise and catch many exceptions in the ordinary course. Text that was evaluated has no file.
_NOT_THE_USERS = (sys.prefix, sys.base_prefix, str(Path(__file__).parents[2]), "<")


class NetworkUse:
    """How often this process has tried to reach a server."""

    def __init__(self) -> None:
        self.attempts = 0
        sys.addaudithook(self._note)

    def _note(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "socket.getaddrinfo" or (event == "socket.connect" and arguments[0].family != socket.AF_UNIX):
            self.attempts += 1


@contextlib.contextmanager
def noting_exceptions(raised: list[BaseException]) -> Iterator[None]:
    """Add each exception that passes through the user's own code, caught or not. It slows every call down."""

    def in_frame(frame: FrameType, event: str, argument: Any) -> Any:
        if event == "exception":
            raised.append(argument[1])
        return in_frame

    def on_call(frame: FrameType, event: str, argument: Any) -> Any:
        frame.f_trace_lines = False
        return None if frame.f_code.co_filename.startswith(_NOT_THE_USERS) else in_frame

    before = sys.gettrace()
    sys.settrace(on_call)
    threading.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(before)
        threading.settrace(before)


def is_of_a_wrong_type(error: BaseException) -> bool:
    # None is what a pattern gives for an answer that it does not match.
    is_about_types = isinstance(error, TypeError | AttributeError) and "NoneType" not in str(error)
    return is_about_types or str(error).startswith("malformed node or string: ")
