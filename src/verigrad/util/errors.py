"""The errors that the command line prints without a traceback, and the stop that becomes one."""

import difflib
import functools
import os
import signal
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from verigrad.util.redaction import redact


class _RedactedError(Exception):
    """An error without secrets in its message, which may quote settings and ends up in logs and summary.json."""

    def __init__(self, message: str) -> None:
        super().__init__(redact(message))


class InputError(_RedactedError):
    """Something that the user gave is wrong. The message names the place and the cause."""


class RunError(_RedactedError):
    """A run cannot go on, for a known reason that is not a fault in its input."""


class RewardDownError(RunError):
    """A reward cannot score anything for now, through no fault of the run's."""


class DivergedError(RunError):
    def __init__(self, what: str) -> None:
        super().__init__(f"Training has diverged: {what} is not finite. Lower training.learning_rate.")


def stop_behind(error: BaseException) -> BaseException | None:
    """A Ctrl-C or a cancel that landed inside a library, which wrapped it in an error of its own as pydantic does."""
    pending = [error]
    for each in pending:
        if isinstance(each, KeyboardInterrupt) or type(each).__name__ == "TerminationSignal":
            return each
        faults = each.errors() if type(each).__module__.startswith("pydantic") and hasattr(each, "errors") else []
        inner = [each.__cause__, each.__context__, *(fault.get("ctx", {}).get("error") for fault in faults)]
        pending += [cause for cause in inner if isinstance(cause, BaseException) and cause not in pending]
    return None


@functools.cache
def repeat_lost_stops() -> None:
    """Send a stop again if it lands in a finalizer, where Python ignores it, as one during garbage collection may."""
    report = sys.unraisablehook

    def hook(lost: Any) -> None:
        if not (stop := lost.exc_value and stop_behind(lost.exc_value)):
            report(lost)
            return
        # A background job ignores Ctrl-C itself.
        as_ctrl_c = signal.SIGTERM if signal.getsignal(signal.SIGINT) == signal.SIG_IGN else signal.SIGINT
        # Later, or it would land in this hook, and be ignored too.
        threading.Timer(0.1, os.kill, (os.getpid(), getattr(stop, "signal", as_ctrl_c))).start()

    sys.unraisablehook = hook


def stop_like_ctrl_c() -> None:
    """Make `kill` and a closed terminal act as Ctrl-C, so that a run notes its status and takes its server down."""
    repeat_lost_stops()
    for number in (signal.SIGTERM, signal.SIGHUP):
        # Under `nohup` it is ignored, and should stay so.
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)


@contextmanager
def stopping_cleanly() -> Iterator[None]:
    stop_like_ctrl_c()
    try:
        yield
    except (KeyboardInterrupt, Exception) as error:
        if not stop_behind(error):
            raise
        raise RunError("Interrupted. The same command resumes after the last finished round.") from error


def nearest(word: str, choices: Iterable[str]) -> str:
    def likeness(choice: str) -> tuple[float, float, str]:
        matcher = difflib.SequenceMatcher(None, choice.lower(), word.lower())
        # The second favours the same letters in another order.
        return matcher.ratio(), matcher.quick_ratio(), choice

    return max(choices, key=likeness)


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that points to the nearest of `choices`."""
    options = sorted(choices)
    if not options:
        return "There are none to choose from."
    return f"Did you mean '{nearest(word, options)}'? Choose from: {', '.join(options)}."


def first_few(names: Sequence[str], most: int = 10) -> str:
    """A list for a message, such as "a, b, and 3 more"."""
    more = f", and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
