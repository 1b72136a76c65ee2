"""A Ctrl-C, a `kill` or a cancel stops the program wherever it lands."""

import logging
import subprocess
import sys

import pytest

from verigrad.util.errors import RunError, stop_behind
from verigrad.util.terminal import show_log

PROGRAM = """
import signal, time
from verigrad.util.errors import stop_like_ctrl_c

class TerminationSignal(BaseException):
    signal = signal.SIGTERM

def cancel(*_):
    raise TerminationSignal

class Garbage:
    def __del__(self):
        {finalizer}

{setup}
stop_like_ctrl_c()
{handler}
try:
    Garbage()
    time.sleep({seconds})
except BaseException as stop:
    print(type(stop).__name__)
"""


def run(finalizer, setup="", handler="", seconds=20):
    program = PROGRAM.format(finalizer=finalizer, setup=setup, handler=handler, seconds=seconds)
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)


@pytest.mark.parametrize(
    ("name", "changes", "expected"),
    [
        ("SIGINT", {}, "KeyboardInterrupt"),
        ("SIGTERM", {}, "KeyboardInterrupt"),
        ("SIGTERM", {"setup": "signal.signal(signal.SIGINT, signal.SIG_IGN)"}, "KeyboardInterrupt"),
        ("SIGTERM", {"handler": "signal.signal(signal.SIGTERM, cancel)"}, "TerminationSignal"),
    ],
)
def test_a_stop_that_lands_in_a_finalizer_still_stops_the_program(name, changes, expected):
    result = run(f"signal.raise_signal(signal.{name})", **changes)
    assert (result.stdout, result.stderr) == (f"{expected}\n", "")


def test_any_other_error_in_a_finalizer_is_reported_and_stops_nothing():
    result = run("1 / 0", seconds=0.3)
    assert not result.stdout
    assert "ZeroDivisionError" in result.stderr


def test_an_error_in_cleaning_up_after_a_stop_does_not_hide_it():
    error, stop = ValueError("Task run is not set"), KeyboardInterrupt()
    error.__context__ = stop
    assert stop_behind(error) is stop
    assert stop_behind(RunError("The disk is full.")) is None


@pytest.mark.parametrize(("cause", "is_shown"), [(KeyboardInterrupt(), False), (OSError(), True)])
def test_an_error_that_prefect_logs_has_no_traceback_if_a_stop_caused_it(caplog, cause, is_shown):
    show_log()
    error = ValueError("Task run is not set")
    error.__context__ = cause
    logger = logging.getLogger("prefect.task_runs")
    logger.addHandler(caplog.handler)
    try:
        logger.error("Task run failed.", exc_info=error)
    finally:
        logger.removeHandler(caplog.handler)
    assert "Task run failed." in caplog.text
    assert ("ValueError" in caplog.text) == is_shown
