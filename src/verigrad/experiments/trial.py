"""A search's run. It trains up to a number of samples, is scored on validation there, and never sees the hold-out."""

import logging
import re
from collections.abc import Sequence
from contextlib import closing, suppress

from verigrad.experiments.halving import score_file
from verigrad.loop.job import Job
from verigrad.loop.ledger import restore_state
from verigrad.loop.stopping import stop_reason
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
    """Take the place of `job.run`."""
    with closing(_Trial(job, stop)) as trial:
        trial.run()


class _Paused(BaseException):
    """Leaves the loop as an interruption does, after a round that is safely stored."""


class _Trial(Job):
    def __init__(self, job: Job, stop: int) -> None:
        super().__init__(job.plan, job.folder, job.stages, checks=job._checks)
        self._stop, self._show = stop, job.watcher
        self.watcher = self._pause_when_due

    def baseline(self) -> None:
        """The hold-out is left for the winner."""

    def evaluate(self) -> None:
        """The hold-out is left for the winner."""

    def train(self) -> None:
        score = None
        try:
            score = self._score_at_stop()
        except DivergedError as error:
            logger.warning("%s: %s The search goes on without it.", self.plan.name, error)
            write_summary(self.plan, self.folder, status="failed", message=str(error))
        else:
            message = f"A search stopped it after {self._stop:,} samples, and does not score the hold-out."
            write_summary(self.plan, self.folder, status="interrupted", message=message)
        write_json(score_file(self.folder, self._stop), {"score": score})

    def _score_at_stop(self) -> float:
        # As after a kill between the last round and its score.
        was_there = self._is_due(self._rounds_to_stop())
        if not was_there:
            # The plan is that of the whole budget, so every schedule runs as if there were no pause.
            with suppress(_Paused):
                super().train()
        metrics, config = self._rounds_to_stop(), self.plan.config
        if metrics[-1].get(config.score) is not None:
            return float(metrics[-1][config.score])
        if was_there:
            restore_state(config, self.runtime, self.folder, self.plan.key("train"), metrics)
        tasks = read_table(self.folder.split("validation"), "split")
        answers = self.stages.evaluate(self.runtime, len(metrics), tasks, "current", 0)
        return float(self.plan.kind.validation_figures(answers.to_pylist())[config.score] or 0)

    def _rounds_to_stop(self) -> list[Row]:
        metrics = read_rounds(self.folder, self.plan.key("train"))["metrics"]
        before = sum(row["budget_used"] < self._stop for row in metrics)
        return metrics[: before + 1]

    def _is_due(self, metrics: Sequence[Row]) -> bool:
        """A run that ends at the stop is not paused, so that it saves its adapters."""
        is_there = bool(metrics) and metrics[-1]["budget_used"] >= self._stop
        return is_there and stop_reason(self.plan.kind, metrics) is None

    def _pause_when_due(self, metrics: Sequence[Row]) -> None:
        if self._show:
            self._show(metrics)
        if self._is_due(metrics[1:]):
            raise _Paused
