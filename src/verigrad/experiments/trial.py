"""A search's run. It trains up to a number of samples, is scored on validation there, and never sees the hold-out."""

import logging
import re
from collections.abc import Sequence

from verigrad.experiments.halving import score_file
from verigrad.loop.job import Job
from verigrad.loop.ledger import restore_state
from verigrad.loop.stopping import budget_used, stop_reason
from verigrad.loop.summary import write_summary
from verigrad.store.files import write_json
from verigrad.store.parquet import read_rounds, read_table
from verigrad.types import Row
from verigrad.util.errors import DivergedError

logger = logging.getLogger(__name__)


def split_name(name: str) -> tuple[str, int | None]:
    """COMPARISON/ARM@SAMPLES as the arm and its stop. In the name, it passes through any copy of the train flow."""
    match = re.fullmatch(r"(.+/.+)@([1-9][0-9]{,12})", name)
    return (match[1], int(match[2])) if match else (name, None)


def run_trial(job: Job, stop: int) -> None:
    """Take the place of `job.run`. The hold-out is left for the winner."""
    job.prepare()
    score = None
    try:
        score = _score_at(job, stop)
    except DivergedError as error:
        logger.warning("%s: %s The search goes on without it.", job.plan.name, error)
        write_summary(job.plan, job.folder, status="failed", message=str(error))
    else:
        message = f"A search stopped it after {stop:,} samples, and does not score the hold-out."
        write_summary(job.plan, job.folder, status="interrupted", message=message)
    write_json(score_file(job.folder, stop), {"score": score})


def _score_at(job: Job, stop: int) -> float:
    config, kind, key = job.plan.config, job.plan.kind, job.plan.key("train")

    def rounds_to_stop() -> list[Row]:
        metrics = read_rounds(job.folder, key)["metrics"]
        before = sum(row["budget_used"] < stop for row in metrics)
        return metrics[: before + 1]

    def is_due(metrics: Sequence[Row]) -> bool:
        """A run that ends at the stop is not paused, so that it saves its adapters."""
        return budget_used(metrics) >= stop and stop_reason(kind, metrics) is None

    # As after a kill between the last round and its score.
    was_there = is_due(rounds_to_stop())
    if not was_there:
        # The plan is that of the whole budget, so every schedule runs as if there were no pause.
        job.train(should_pause=is_due)
    metrics = rounds_to_stop()
    if metrics[-1].get(config.score) is not None:
        return float(metrics[-1][config.score])
    if was_there:
        restore_state(config, job.runtime, job.folder, key, metrics)
    tasks = read_table(job.folder.split("validation"), "split")
    answers = job.stages.evaluate(job.runtime, len(metrics), tasks, "current", 0)
    return float(kind.validation_figures(answers.to_pylist())[config.score] or 0)
