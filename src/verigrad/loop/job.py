"""The steps of a run that need the model. Each skips what the folder already holds under the same key."""

import contextlib
import logging
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path

import pyarrow as pa

from verigrad import ranks
from verigrad.config.schema import Pipeline
from verigrad.errors import InputError, RunError, stop_behind
from verigrad.hashing import digest
from verigrad.loop import summary
from verigrad.loop.further import further_answers
from verigrad.loop.ledger import Ledger
from verigrad.loop.lineage import lineage_of
from verigrad.loop.plan import Plan
from verigrad.loop.progress import with_progress
from verigrad.loop.rounds import run_rounds
from verigrad.loop.runtimes import AnyRuntime, start_runtime
from verigrad.loop.splits import write_splits
from verigrad.loop.stopping import stop_reason
from verigrad.policy.locate import pin_adapter, weights_file
from verigrad.policy.policy import Weights
from verigrad.stages import Stages
from verigrad.stages.runtime import Runtime
from verigrad.store.adapters import write_adapter
from verigrad.store.files import read_json, write_json
from verigrad.store.parquet import key_of, read_table, write_table
from verigrad.store.run_folder import RunFolder
from verigrad.store.stored_rounds import read_rounds
from verigrad.tables.columns import Row, make_table

logger = logging.getLogger(__name__)

# Called after each round with the metrics so far, from a row for round 0.
Watcher = Callable[[Sequence[Row]], None]


class Job:
    """The caller holds the folder's lock."""

    def __init__(self, plan: Plan, folder: RunFolder, stages: Stages, watcher: Watcher | None = None) -> None:
        self.plan, self.folder, self.stages, self._watcher = plan, folder, stages, watcher
        self._adapters = plan.config.saved_policies

    def run(self) -> None:
        self.plan.refuse_to_overwrite(self.folder)
        self.plan.write(self.folder)
        write_splits(self.plan, self.folder)
        self.baseline()
        self.train()
        self.evaluate()

    @cached_property
    def runtime(self) -> AnyRuntime:
        logger.info("Loading %s.", self.plan.config.subject)
        return start_runtime(self.plan.config, self.folder)

    def close(self) -> None:
        if "runtime" in vars(self):
            self.runtime.close()

    def baseline(self) -> None:
        key = self.plan.key("holdout")
        if not self._is_scored(self.folder.baseline, key):
            with self._running():
                table, seconds = self._score_holdout("baseline", 0, self.runtime.policy.initial_weights)
                self._store_scores(self.folder.baseline, table, {"baseline": seconds}, key)
        self._score_benchmarks("baseline", 0, key)

    def train(self) -> None:
        key = self.plan.key("train")
        if self._is_trained(key):
            logger.info("Training had already finished.")
            return
        with self._running():
            runtime = self.runtime
            ledger = Ledger(runtime, self.stages, self.folder, key)
            self.folder.training.unlink(missing_ok=True)
            rounds = run_rounds(runtime, self.stages, ledger, self._split("validation"))
            for _ in with_progress(rounds, len(ledger.metrics), self.plan.config.total_rounds, self.plan.config.kind):
                summary.mark_running(self.plan, self.folder)
                if self._watcher:
                    self._watcher([{"round": 0, **ledger.validation[0]}, *ledger.metrics])
            if read_json(self.folder.plan("train")) != self.plan.concern("train"):
                raise RunError(
                    f"{self.folder.path}: DVC, or something else, replaced files here during the run. "
                    "Its rounds are kept: run it again."
                )
            self._export(ledger, key)

    def _is_trained(self, key: str) -> bool:
        folder = self.folder
        outputs = (folder.training, *(weights_file(folder.adapters[name]) for name in self._adapters))
        if not all(path.exists() for path in outputs) or (done := read_json(folder.training))["key"] != key:
            return False
        is_this_plan = done["planned_rounds"] == self.plan.config.total_rounds
        return is_this_plan and done["rounds"] == len(read_rounds(folder, key)["metrics"])

    def _export(self, ledger: Ledger, key: str) -> None:
        runtime, folder, last = self.runtime, self.folder, len(ledger.metrics)
        lineages = {number: lineage_of(self.plan, folder, number) for number in {last, ledger.best_round}}
        for name, weights, number in [
            ("final", runtime.policy.weights(), last),
            ("best", ledger.best_weights, ledger.best_round),
            ("ema", runtime.ema, last),
        ]:
            if name in self._adapters and weights:
                write_adapter(folder.adapters[name], runtime.policy, weights, {"policy": name, **lineages[number]})
            else:
                # DVC needs every output that it was promised to exist.
                shutil.rmtree(folder.adapters[name], ignore_errors=True)
                folder.adapters[name].mkdir()
        outcome = {
            "key": key,
            "rounds": last,
            "planned_rounds": self.plan.config.total_rounds,
            "stop_reason": stop_reason(runtime.pipeline, ledger.metrics),
            "best_round": ledger.best_round,
            "trained_weights": sum(parameter.numel() for parameter in runtime.policy.parameters.values()),
            **runtime.describe(),
            "ranks": ranks.count(),
        }
        write_json(folder.training, outcome)

    def evaluate(self) -> None:
        folder, training = self.folder, read_json(self.folder.training)
        weights = [pin_adapter(folder.adapters[name]) for name in self._adapters]
        key = digest(self.plan.key("holdout", "train"), training["rounds"], training["best_round"], weights)
        baseline = read_table(folder.baseline, "evaluation")
        if not self._is_scored(folder.trained, key):
            with self._running():
                self._score_trained(baseline, training["rounds"], training["best_round"], key)
        self._score_benchmarks("final", training["rounds"], key)
        trained = read_table(folder.trained, "evaluation")
        summary.mark_completed(self.plan, folder, baseline.to_pylist(), trained.to_pylist())

    def _score_trained(self, baseline: pa.Table, last: int, best: int, key: str) -> None:
        """Scores the adapters as they were saved, so the figures are those of the files that users load."""
        tables = {"baseline": baseline}
        seconds = read_json(self.folder.timing_of(self.folder.baseline))["seconds_per_answer"]
        for name in self._adapters:
            number = best if name == "best" else last
            if name == "best" and best in (0, last):
                same = "final" if best == last else "baseline"
                rows = (row | {"policy": name} for row in tables[same].to_pylist())
                tables[name] = make_table("evaluation", rows, self.plan.config.kind)
                seconds[name] = seconds[same]
            else:
                weights = self.runtime.read_weights(self.folder.adapters[name])
                tables[name], seconds[name] = self._score_holdout(name, number, weights)
        self._store_scores(self.folder.trained, pa.concat_tables(map(tables.get, self._adapters)), seconds, key)

    def _score_holdout(self, name: str, number: int, weights: Weights) -> tuple[pa.Table, float]:
        """The answers, and the seconds that each took."""
        tasks, runtime, config = self._split("holdout"), self.runtime, self.plan.config
        # A language model also samples answers, and the last control policy is also played at other radii.
        unit, more = ("tasks", config.evaluation.k) if isinstance(config, Pipeline) else ("episodes", name == "final")
        logger.info("Scoring the %s policy on %d hold-out %s.", name, len(tasks), unit)
        started = time.perf_counter()
        with runtime.policy.using(weights):
            table = self.stages.evaluate(runtime, number, tasks, name, more)
        return table, (time.perf_counter() - started) / len(table)

    def _score_benchmarks(self, name: str, number: int, key: str) -> None:
        """And the perturbed hold-out. With neither, the table is empty, since DVC needs every output to exist."""
        path, config, answers = self.folder.benchmarks[name], self.plan.config, make_table("evaluation", [])
        if path.exists() and key_of(read_table(path, "evaluation")) == key:
            return
        if isinstance(config, Pipeline) and (config.benchmarks.sets or config.perturbations):
            with self._running():
                runtime = self.runtime
                assert isinstance(runtime, Runtime)
                weights = runtime.read_weights(self.folder.adapters[name]) if number else runtime.policy.initial_weights
                with runtime.policy.using(weights):
                    answers = further_answers(runtime, self.stages, self._split("holdout"), name, number)
        write_table(path, "evaluation", answers, key)

    def _is_scored(self, path: Path, key: str) -> bool:
        return path.exists() and self.folder.timing_of(path).exists() and key_of(read_table(path, "evaluation")) == key

    def _store_scores(self, path: Path, table: pa.Table, seconds: dict[str, float], key: str) -> None:
        write_json(self.folder.timing_of(path), {"seconds_per_answer": seconds})
        write_table(path, "evaluation", table, key)

    def _split(self, name: str) -> pa.Table:
        return read_table(self.folder.split(name), "split")

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        """Takes down scores and a report that are about to go out of date, and notes a failure."""
        summary.mark_running(self.plan, self.folder)
        self.folder.report.unlink(missing_ok=True)
        try:
            yield
        except BaseException as error:
            stop = stop_behind(error)
            # If the disk is what failed, the first error is the one to report.
            with contextlib.suppress(InputError, RunError):
                summary.mark_stopped(self.plan, self.folder, stop or error)
            if stop and stop is not error:
                raise stop from None
            raise
