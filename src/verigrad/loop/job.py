"""The steps of a run that need the model. Each skips what the folder already holds under the same key."""

import contextlib
import logging
import shutil
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import pyarrow as pa

from verigrad.errors import InputError, RunError
from verigrad.loop import summary
from verigrad.loop.ledger import Ledger, read_rounds
from verigrad.loop.plan import Plan
from verigrad.loop.progress import with_progress
from verigrad.loop.rounds import run_rounds
from verigrad.loop.splits import write_splits
from verigrad.loop.stopping import stop_reason
from verigrad.policy.policy import Weights
from verigrad.stages import Stages
from verigrad.stages.runtime import Runtime
from verigrad.store.adapters import WEIGHTS_FILE, read_adapter, write_adapter
from verigrad.store.files import read_json, write_json
from verigrad.store.parquet import key_of, read_table, write_table
from verigrad.store.run_folder import RunFolder
from verigrad.tables.columns import make_table

logger = logging.getLogger(__name__)


class Job:
    """The caller holds the folder's lock."""

    def __init__(self, plan: Plan, folder: RunFolder, stages: Stages) -> None:
        self.plan, self.folder, self.stages = plan, folder, stages

    def run(self) -> None:
        self.plan.refuse_to_overwrite(self.folder)
        self.plan.write(self.folder)
        write_splits(self.plan, self.folder)
        self.baseline()
        self.train()
        self.evaluate()

    @cached_property
    def runtime(self) -> Runtime:
        logger.info("Loading %s.", self.plan.config.model.name)
        return Runtime(self.plan.config, self._split("examples").to_pylist())

    def baseline(self) -> None:
        key = self.plan.key("holdout")
        if not _is_current(self.folder.baseline, key):
            summary.mark_running(self.plan, self.folder)
            with self._noting_failure():
                table = self._score_holdout("baseline", 0, self.runtime.policy.initial_weights)
                write_table(self.folder.baseline, "evaluation", table, key)

    def train(self) -> None:
        folder, key = self.folder, self.plan.key("train")
        adapters = ("final", "best", "ema") if self.plan.config.ema.enabled else ("final", "best")
        outputs = (folder.training, folder.rounds, *(folder.adapters[name] / WEIGHTS_FILE for name in adapters))
        if all(path.exists() for path in outputs) and (done := read_json(folder.training))["key"] == key:
            read_rounds(folder, done["rounds"], key)
            logger.info("Training had already finished.")
            return

        with self._noting_failure():
            runtime = self.runtime
            ledger = Ledger(runtime, folder, key)
            folder.training.unlink(missing_ok=True)
            folder.trained.unlink(missing_ok=True)
            summary.mark_running(self.plan, folder, len(ledger.metrics))
            rounds = run_rounds(runtime, self.stages, ledger, self._split("validation"))
            for metrics in with_progress(rounds, ledger.metrics, self.plan.config.rounds):
                summary.mark_running(self.plan, folder, metrics["round"])
            self._export(ledger, key)

    def _export(self, ledger: Ledger, key: str) -> None:
        runtime, folder = self.runtime, self.folder
        for name, weights in {
            "final": runtime.policy.weights(),
            "best": ledger.best_weights,
            "ema": runtime.ema,
        }.items():
            if weights is not None:
                write_adapter(folder.adapters[name], runtime.policy, weights, folder.work)
            else:
                # DVC needs every output that it was promised to exist.
                shutil.rmtree(folder.adapters[name], ignore_errors=True)
                folder.adapters[name].mkdir()
        outcome = {
            "key": key,
            "rounds": len(ledger.metrics),
            "stop_reason": stop_reason(runtime.config, ledger.metrics),
            "best_round": ledger.best_round,
            "trained_weights": sum(parameter.numel() for parameter in runtime.policy.parameters.values()),
            "fast_path": runtime.policy.fast,
        }
        write_json(folder.training, outcome)

    def evaluate(self) -> None:
        folder, key = self.folder, self.plan.key("holdout", "train")
        with self._noting_failure():
            baseline = read_table(folder.baseline, "evaluation")
            if not _is_current(folder.trained, key):
                summary.mark_running(self.plan, folder, read_json(folder.training)["rounds"])
                write_table(folder.trained, "evaluation", self._score_trained(baseline), key)
            trained = read_table(folder.trained, "evaluation")
            summary.mark_completed(self.plan, folder, baseline.to_pylist(), trained.to_pylist())

    def _score_trained(self, baseline: pa.Table) -> pa.Table:
        """Scores the adapters as they were saved, so the figures are those of the files that users load."""
        training = read_json(self.folder.training)
        last, best = training["rounds"], training["best_round"]

        def score(name: str, number: int) -> pa.Table:
            return self._score_holdout(name, number, read_adapter(self.folder.adapters[name], self.runtime.policy))

        final = score("final", last)
        if best in (0, last):
            same = final if best == last else baseline
            tables = [final, make_table("evaluation", (row | {"policy": "best"} for row in same.to_pylist()))]
        else:
            tables = [final, score("best", best)]
        return pa.concat_tables([*tables, score("ema", last)] if self.plan.config.ema.enabled else tables)

    def _score_holdout(self, name: str, number: int, weights: Weights) -> pa.Table:
        tasks = self._split("holdout")
        logger.info("Scoring the %s policy on %d hold-out tasks.", name, len(tasks))
        with self.runtime.policy.using(weights):
            return self.stages.evaluate(self.runtime, number, tasks, name, self.plan.config.evaluation.k)

    def _split(self, name: str) -> pa.Table:
        return read_table(self.folder.split(name), "split")

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            # If the disk is what failed, the first error is the one to report.
            with contextlib.suppress(InputError, RunError):
                summary.mark_stopped(self.folder, error)
            raise


def _is_current(path: Path, key: str) -> bool:
    return path.exists() and key_of(read_table(path, "evaluation")) == key
