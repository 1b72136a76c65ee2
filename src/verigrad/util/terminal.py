"""Print progress to standard error and results to standard output. Neither reads text as markup."""

import logging
import time
from collections.abc import Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from verigrad.util.errors import stop_behind
from verigrad.util.redaction import redact

# Prefect logs a failed flow or task here, with the exceptions behind the failure.
_PREFECT_LOGGERS = ("prefect.flow_runs", "prefect.task_runs")


class _PlainConsole(Console):
    """Shows control characters in any text that it prints, a table's cells included, and never sends them."""

    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(printable_lines(text), **options)


STDERR = _PlainConsole(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


class _ConsoleHandler(logging.Handler):
    """Prints through the console, so that lines appear above a live progress bar."""

    said_at = time.monotonic()

    def emit(self, record: logging.LogRecord) -> None:
        _ConsoleHandler.said_at = time.monotonic()
        warning = record.levelno >= logging.WARNING
        STDERR.print(("Warning: " if warning else "") + record.getMessage(), style="yellow" if warning else None)


QUIET_SECONDS = 20


def say_if_quiet(message: str, *values: object) -> None:
    """Log how far a stage has got, if nothing has been said for a while. A quick stage says nothing."""
    if time.monotonic() - _ConsoleHandler.said_at > QUIET_SECONDS:
        _ConsoleHandler.said_at = time.monotonic()
        logging.getLogger(__name__).info(f"  {message}", *values)


def results_console() -> Console:
    console = _PlainConsole(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 160
    return console


def plain_table(rows: Sequence[Mapping[str, str]]) -> Table:
    table = Table(*map(printable, rows[0]), box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*map(printable, row.values()))
    return table


def printable(text: str) -> str:
    """Escape text so that it is on one line, with no character that a terminal would obey."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def _redact_record(record: logging.LogRecord) -> bool:
    """A log filter. The traceback becomes part of the message, since a handler would format it anew."""
    message = record.getMessage()
    error = record.exc_info[1] if record.exc_info else None
    # Prefect raises errors of its own when a stop lands while it starts a task. They are no failure.
    if record.exc_info and error and not stop_behind(error):
        message += f"\n{logging.Formatter().formatException(record.exc_info)}"
    record.msg, record.args, record.exc_info = redact(message), None, None
    return True


def show_log() -> None:
    for name in _PREFECT_LOGGERS:
        logging.getLogger(name).addFilter(_redact_record)
    logger = logging.getLogger("verigrad")
    logger.setLevel(logging.INFO)
    logger.propagate = False
    if not any(isinstance(handler, _ConsoleHandler) for handler in logger.handlers):
        logger.addHandler(_ConsoleHandler())
