"""Show how far the rounds have got, on standard error."""

import logging
import time
from collections import deque
from collections.abc import Iterable, Iterator

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from verigrad.loop.kind import Kind
from verigrad.types import Row
from verigrad.util.terminal import STDERR

logger = logging.getLogger(__name__)

_ROUNDS_FOR_ESTIMATE = 10


def with_progress(rounds: Iterable[Row], done: int, kind: Kind) -> Iterator[Row]:
    """A line for each round, under a live bar where there is a terminal."""
    total = kind.config.total_rounds
    times = deque([time.perf_counter()], maxlen=_ROUNDS_FOR_ESTIMATE + 1)
    columns = (TextColumn("Training"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    left_column = TextColumn("{task.description}")
    with Progress(*columns, left_column, console=STDERR, transient=True, disable=not STDERR.is_terminal) as bar:
        task = bar.add_task("", total=total, completed=done)
        for row in rounds:
            times.append(time.perf_counter())
            seconds_a_round = (times[-1] - times[0]) / (len(times) - 1)
            minutes, rest = divmod(round(seconds_a_round * (total - row["round"])), 60)
            left = f"{minutes}:{rest:02d} left"
            bar.update(task, completed=row["round"], description=left)
            logger.info("Round %d/%d  %s", row["round"], total, "  ".join([*kind.progress_figures(row), left]))
            kind.warn_of_losses(row)
            yield row
