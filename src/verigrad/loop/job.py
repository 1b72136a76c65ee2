"""The steps of a run: train, and score the policy before and after. Each skips what the folder already holds."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict
from functools import cached_property
from pathlib import Path

import pyarrow as pa

from verigrad.loop.ledger import Ledger
from verigrad.loop.plan import Plan
from verigrad.loop.resuming import refuse_missing_input, refuse_other_run, write_splits
from verigrad.loop.rounds import run_rounds
from verigrad.loop.runtime import Runtime, Stages
from verigrad.loop.stopping import stop_reason
from verigrad.loop.summary import mark_completed, running, with_progress, write_summary
from verigrad.loop.tracking import Tracking
from verigrad.model.loading import remove_adapter, write_adapter
from verigrad.model.pinning import pin_adapter, weights_file
from verigrad.store.files import DamagedError, read_json, write_json
from verigrad.store.integrity import cause_of, check_adapter, discard_damaged
from verigrad.store.parquet import key_of, read_rounds, read_table, write_table
from verigrad.store.run_folder import RunFolder
from verigrad.store.side_inputs import (
    FilesRead,
    changed_files,
    changed_side_input,
    files_read_for,
    pin_stages,
    refuse_edited,
)
from verigrad.store.tables import make_table
from verigrad.types import Finding, Row, Weights
from verigrad.util import ranks
from verigrad.util.errors import RunError
from verigrad.util.hashing import digest
from verigrad.util.user_code.file_use import listening

logger = logging.getLogger(__name__)

# Called after each round with the metrics so far, from a row for round 0.
Watcher = Callable[[Sequence[Row]], None]


class Job:
    """The caller holds the folder's lock."""

    def __init__(self, plan: Plan, folder: RunFolder, stages: Stages | None = None, *, checks: bool = True) -> None:
        self.plan, self.folder, self._checks = plan, folder, checks
        self.watcher: Watcher | None = None
        self.stages = stages or plan.kind.stages
        self._adapters = plan.config.saved_policies
        self._files = FilesRead(name for pins in plan.inputs.values() for name in pins)
        self._tracking = Tracking(plan, folder)

    def run(self) -> None:
        """Take the steps that dvc.yaml lists, but for the report."""
        self.prepare()
        # First, so that a run shows whether it learns as soon as it can.
        self.train()
        self.baseline()
        self.evaluate()

    def prepare(self) -> None:
        refuse_other_run(self.plan, self.folder, pin_stages(vars(self.stages).values()))
        discard_damaged(self.folder)
        self.plan.write(self.folder)
        write_splits(self.plan, self.folder)

    @cached_property
    def runtime(self) -> Runtime:
        refuse_missing_input(self.plan, self.folder)
        return self.plan.kind.start(self.folder, self.stages)

    def close(self) -> None:
        with closing(self._tracking):
            if "runtime" in vars(self):
                self.runtime.close()

    def train(self, should_pause: Callable[[Sequence[Row]], bool] | None = None) -> None:
        """`should_pause` is given the metrics after each round. A run that pauses saves no adapters."""
        key = self.plan.key("train")
        if self._is_trained(key):
            logger.info("Training had already finished.")
            self._tracking.catch_up()
            return
        with running(self.plan, self.folder), listening(self._files.note):
            kind = self.plan.kind
            validation, holdout = (read_table(self.folder.split(name), "split") for name in ("validation", "holdout"))
            findings = kind.check_before_training(self.runtime) if self._checks else []
            findings += kind.check_lengths(self.runtime, validation, holdout)
            ledger = Ledger(kind, self.runtime, self.folder, key, self._files)
            self.folder.training.unlink(missing_ok=True)
            if ledger.metrics:
                self._tracking.update(ledger.curves)
            for _ in with_progress(run_rounds(kind, self.runtime, ledger, validation), len(ledger.metrics), kind):
                write_summary(self.plan, self.folder)
                self._tracking.update(ledger.curves)
                if self.watcher:
                    self.watcher(ledger.curves)
                if should_pause and should_pause(ledger.metrics):
                    return
            if read_json(self.folder.plan("train")) != self.plan.concern("train"):
                raise RunError(
                    f"{self.folder.path}: DVC, or something else, replaced files here during the run. "
                    "Its rounds are kept: run it again."
                )
            self._export(ledger, key, findings)

    def _is_trained(self, key: str) -> bool:
        folder = self.folder
        outputs = (folder.training, *(weights_file(folder.adapters[name]) for name in self._adapters))
        if not all(path.exists() for path in outputs) or (done := read_json(folder.training))["key"] != key:
            return False
        is_this_plan = done["planned_rounds"] == self.plan.config.total_rounds
        if changed_side_input(folder, pin_stages(vars(self.stages).values())):
            return False
        if not is_this_plan or done["rounds"] != len(read_rounds(folder, key)["metrics"]):
            return False
        try:
            self._check_adapters()
        except DamagedError as error:
            logger.warning("%s It is made again.", cause_of(error))
            return False
        return True

    def _check_adapters(self) -> None:
        for name in self._adapters:
            check_adapter(self.folder.adapters[name])

    def _export(self, ledger: Ledger, key: str, findings: Sequence[Finding]) -> None:
        learner, folder, last = self.runtime.learner, self.folder, len(ledger.metrics)
        lineages = {number: self.plan.lineage(folder, number) for number in {last, ledger.best_round}}
        for name, weights, number in [
            ("final", learner.policy.weights(), last),
            ("best", ledger.best_weights, ledger.best_round),
            ("ema", learner.average, last),
        ]:
            if name in self._adapters and weights:
                write_adapter(folder.adapters[name], learner.policy, weights, {"policy": name, **lineages[number]})
            else:
                remove_adapter(folder.adapters[name])
                # DVC needs every output that it was promised to exist.
                folder.adapters[name].mkdir(exist_ok=True)
        outcome = {
            "key": key,
            "rounds": last,
            "planned_rounds": self.plan.config.total_rounds,
            "stop_reason": stop_reason(self.plan.kind, ledger.metrics),
            "best_round": ledger.best_round,
            "trained_weights": sum(parameter.numel() for parameter in learner.policy.parameters.values()),
            **learner.describe(),
            "ranks": ranks.count(),
            "checks": list(map(asdict, findings)),
            "last_checks": list(map(asdict, self.plan.kind.check_after_training(self.runtime, folder, ledger.metrics))),
        }
        write_json(folder.training, outcome)

    def baseline(self) -> None:
        with self._noting_files(self.folder.baseline, self.folder.benchmarks["baseline"]):
            key = self.plan.key("holdout")
            if not self._is_scored(self.folder.baseline, key):
                with running(self.plan, self.folder):
                    table, seconds = self._score_holdout("baseline", 0, self.runtime.learner.policy.initial_weights)
                    self._store_scores(self.folder.baseline, table, {"baseline": seconds}, key)
            self._score_further("baseline", 0, key)

    def evaluate(self) -> None:
        self._check_adapters()
        with self._noting_files(self.folder.trained, self.folder.benchmarks["final"]):
            folder, training = self.folder, read_json(self.folder.training)
            weights = [pin_adapter(folder.adapters[name]) for name in self._adapters]
            key = digest(self.plan.key("holdout", "train"), training["rounds"], training["best_round"], weights)
            baseline = read_table(folder.baseline, "evaluation")
            if not self._is_scored(folder.trained, key):
                with running(self.plan, self.folder):
                    self._score_trained(baseline, training["rounds"], training["best_round"], key)
            self._score_further("final", training["rounds"], key)
            trained = read_table(folder.trained, "evaluation")
            mark_completed(self.plan, folder, baseline.to_pylist(), trained.to_pylist())

    @contextmanager
    def _noting_files(self, scores: Path, benchmarks: Path) -> Iterator[None]:
        """Keep with the scores the files that the user's code read for them, and score again if one has changed."""
        timing = self.folder.timing_of(scores)
        if changed := changed_files(files_read_for(self.folder, scores)):
            logger.info("%s has changed, so the hold-out is scored again.", changed[0])
            # The trained policies' scores may hold a copy of the baseline's.
            for path in (self.folder.trained, benchmarks, scores, timing):
                path.unlink(missing_ok=True)
        try:
            with listening(self._files.note):
                yield
        finally:
            if timing.exists() and (files := self._files.with_earlier(files_read_for(self.folder, scores))):
                write_json(timing, read_json(timing) | {"files_read": files})
        refuse_edited(self._files.with_earlier({}), self._files.own_with_earlier({}))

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
                weights = self.runtime.learner.read_weights(self.folder.adapters[name])
                tables[name], seconds[name] = self._score_holdout(name, number, weights)
        self._store_scores(self.folder.trained, pa.concat_tables(map(tables.get, self._adapters)), seconds, key)

    def _score_holdout(self, name: str, number: int, weights: Weights) -> tuple[pa.Table, float]:
        """The answers, and the seconds that each took."""
        tasks, runtime = self._holdout(), self.runtime
        started = time.perf_counter()
        with runtime.learner.policy.using(weights):
            table = self.plan.kind.score_holdout(runtime, number, tasks, name)
        return table, (time.perf_counter() - started) / len(table)

    def _score_further(self, name: str, number: int, key: str) -> None:
        """Score what the kind asks beyond the hold-out. With nothing the table is empty, as DVC needs it to exist."""
        path, answers = self.folder.benchmarks[name], make_table("evaluation", [])
        if path.exists() and key_of(read_table(path, "evaluation")) == key:
            return
        if self.plan.kind.scores_further:
            with running(self.plan, self.folder):
                runtime = self.runtime
                policy = runtime.learner.policy
                weights = runtime.learner.read_weights(self.folder.adapters[name]) if number else policy.initial_weights
                with policy.using(weights):
                    answers = self.plan.kind.further_answers(runtime, number, self._holdout(), name)
        write_table(path, "evaluation", answers, key)

    def _is_scored(self, path: Path, key: str) -> bool:
        return path.exists() and self.folder.timing_of(path).exists() and key_of(read_table(path, "evaluation")) == key

    def _store_scores(self, path: Path, table: pa.Table, seconds: dict[str, float], key: str) -> None:
        write_json(self.folder.timing_of(path), {"seconds_per_answer": seconds})
        write_table(path, "evaluation", table, key)

    def _holdout(self) -> pa.Table:
        return read_table(self.folder.split("holdout"), "split")
