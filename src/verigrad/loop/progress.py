"""Show how far the rounds have got, on standard error."""

import logging
import time
from collections import deque
from collections.abc import Iterable, Iterator

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from verigrad.types import KindName, Row
from verigrad.util.terminal import STDERR

logger = logging.getLogger(__name__)

_ROUNDS_FOR_ESTIMATE = 10


def with_progress(rounds: Iterable[Row], done: int, total: int, kind: KindName = "text") -> Iterator[Row]:
    """A line for each round, under a live bar where there is a terminal."""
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
            figures = _of_answers(row) if kind == "text" else _of_episodes(row)
            logger.info("Round %d/%d  %s", row["round"], total, "  ".join([*figures, left]))
            if kind == "text":
                _warn_of_losses(row)
            yield row


def _of_episodes(row: Row) -> Iterator[str]:
    returns = {"return": "mean_reward", "validation": "validation_return", "attacked": "validation_worst_return"}
    yield from (f"{label} {row[column]:,.1f}" for label, column in returns.items() if row[column] is not None)


def _warn_of_losses(row: Row) -> None:
    if row["dropped_pairs"]:
        logger.warning("%d pairs had an empty side, or two equal ones, and were dropped.", row["dropped_pairs"])
    if row["entropy"] is None and row["cut_off"]:
        logger.warning("%.0f%% of the given answers were cut off at sampler.max_new_tokens.", 100 * row["cut_off"])
    if row["verifier_errors"]:
        raised, late = row["verifier_errors"] - row["verifier_timeouts"], row["verifier_timeouts"]
        logger.warning("The verifier failed on %d answers and timed out on %d. None is right.", raised, late)
    if not row["updates"]:
        logger.warning("Round %d made no update: %s.", row["round"], _why_no_update(row))


def _of_answers(row: Row) -> Iterator[str]:
    if row["phase"]:
        yield row["phase"]
    if row["accuracy"] is None and row["loss"] is not None:
        yield f"loss {row['loss']:.3f}"
    shares = {
        "correct": row["accuracy"],
        "signal": None if row["entropy"] is None else row["signal_share"],
        "teacher": row["teacher_coverage"],
        "validation": row["validation_accuracy"],
    }
    yield from (f"{label} {value:4.0%}" for label, value in shares.items() if value is not None)


def _why_no_update(row: Row) -> str:
    if row["teacher_coverage"] == 0 and not row["masked_samples"]:
        return "no answer had a peer's solution or feedback that fits in algorithm.reprompt.max_tokens"
    if row["dropped_pairs"]:
        return "all of its pairs were dropped"
    if row["signal_share"] or row["masked_samples"] == row["samples"]:
        return f"{row['masked_samples']} answers were masked as cut off or unscored, and no other had an advantage"
    return "no group had both better and worse answers"
