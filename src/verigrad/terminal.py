"""Standard error is for progress, and standard output for results. Neither reads text as markup."""

import logging
from collections.abc import Mapping, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

STDERR = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


class _ConsoleHandler(logging.Handler):
    """Prints through the console, so that lines appear above a live progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        warning = record.levelno >= logging.WARNING
        STDERR.print(
            ("Warning: " if warning else "") + printable_lines(record.getMessage()), style="yellow" if warning else None
        )


def results_console() -> Console:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 160
    return console


def plain_table(rows: Sequence[Mapping[str, str]]) -> Table:
    table = Table(*rows[0], box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*row.values())
    return table


def printable(text: str) -> str:
    """On one line, and with no character that a terminal would obey."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def show_log() -> None:
    logger = logging.getLogger("verigrad")
    logger.setLevel(logging.INFO)
    logger.propagate = False
    if not any(isinstance(handler, _ConsoleHandler) for handler in logger.handlers):
        logger.addHandler(_ConsoleHandler())
