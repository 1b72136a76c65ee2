"""Where a run stands at any moment: summary.json, and the progress on standard error."""

import contextlib
import logging
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from verigrad.loop.kind import Kind
from verigrad.loop.plan import Plan
from verigrad.store.files import read_json, write_json
from verigrad.store.parquet import read_metrics, read_table
from verigrad.store.run_folder import RunFolder
from verigrad.types import Row
from verigrad.util.errors import InputError, RunError, stop_behind
from verigrad.util.rows import group_by
from verigrad.util.terminal import STDERR

logger = logging.getLogger(__name__)

_RESULTS = (
    "stop_reason",
    "message",
    "trained_weights",
    "fast_path",
    "baseline",
    "final",
    "best",
    "ema",
    "gain",
    "guessing",
    "phases",
    "retention",
    "benchmarks",
    "perturbations",
    "checks",
    "diagnosis",
)


def write_summary(plan: Plan, folder: RunFolder, **state: Any) -> None:
    """Write summary.json. It says that the run is under way and has no results, but for what `state` gives."""
    known = {"pipeline": plan.name, "kind": plan.config.kind, "status": "running", "rounds": folder.finished_rounds()}
    write_json(folder.summary, known | dict.fromkeys(_RESULTS) | state)


def mark_completed(plan: Plan, folder: RunFolder, baseline: Sequence[Row], trained: Sequence[Row]) -> None:
    training, results = read_json(folder.training), plan.kind.results(folder, baseline, group_by(trained, "policy"))
    ending = {
        "status": "completed",
        "message": plan.kind.stop_message(training["stop_reason"], training["rounds"]),
        **{name: training.get(name) for name in ("rounds", "stop_reason", "trained_weights", "fast_path", "checks")},
    }
    write_summary(plan, folder, **ending | results)


@contextlib.contextmanager
def running(plan: Plan, folder: RunFolder) -> Iterator[None]:
    """Takes down scores and a report that are about to go out of date, and notes a failure."""
    write_summary(plan, folder)
    folder.report.unlink(missing_ok=True)
    try:
        yield
    except BaseException as error:
        stop = stop_behind(error)
        # If the disk is what failed, the first error is the one to report.
        with contextlib.suppress(InputError, RunError):
            cause = stop or error
            if isinstance(cause, Exception):
                write_summary(plan, folder, status="failed", message=str(cause))
            else:
                write_summary(plan, folder, status="interrupted")
        if stop and stop is not error:
            raise stop from None
        raise


def read_curves(folder: RunFolder, kind: Kind) -> list[Row]:
    """Each round's metrics, after a row for round 0 that has the first validation."""
    first = read_table(folder.round_table("evaluation", 0), "evaluation").to_pylist()
    return [{"round": 0, **kind.validation_figures(first)}, *read_metrics(folder, folder.finished_rounds())]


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
