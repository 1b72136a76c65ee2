"""The steps of a run that need the model. Each skips what the folder already holds under the same key."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from functools import cached_property
from pathlib import Path

from verigrad.loop import summary
from verigrad.loop.ledger import Ledger
from verigrad.loop.other_run import refuse_missing_input, refuse_other_run
from verigrad.loop.plan import Plan
from verigrad.loop.progress import with_progress
from verigrad.loop.rounds import run_rounds
from verigrad.loop.runtime import Runtime, Stages
from verigrad.loop.scoring import Scoring
from verigrad.loop.splits import write_splits
from verigrad.loop.stopping import stop_reason
from verigrad.loop.summary import running
from verigrad.model.adapters import remove_adapter, write_adapter
from verigrad.model.pinning import weights_file
from verigrad.store.files import DamagedError, read_json, write_json
from verigrad.store.integrity import cause_of, check_adapter, discard_damaged
from verigrad.store.parquet import read_table
from verigrad.store.run_folder import RunFolder
from verigrad.store.side_inputs import (
    FilesRead,
    changed_files,
    changed_side_input,
    files_read_for,
    pin_stages,
    refuse_edited,
)
from verigrad.store.stored_rounds import read_rounds
from verigrad.types import Finding, Row
from verigrad.util import ranks
from verigrad.util.errors import RunError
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

    def run(self) -> None:
        """Take the steps that dvc.yaml lists, but for the report."""
        refuse_other_run(self.plan, self.folder, pin_stages(vars(self.stages).values()))
        discard_damaged(self.folder)
        self.plan.write(self.folder)
        write_splits(self.plan, self.folder)
        # First, so that a run shows whether it learns as soon as it can.
        self.train()
        self.baseline()
        self.evaluate()

    @cached_property
    def runtime(self) -> Runtime:
        refuse_missing_input(self.plan, self.folder)
        return self.plan.kind.start(self.folder, self.stages)

    def close(self) -> None:
        if "runtime" in vars(self):
            self.runtime.close()

    @property
    def _scoring(self) -> Scoring:
        return Scoring(self.plan, self.folder, lambda: self.runtime)

    def baseline(self) -> None:
        with self._noting_files(self.folder.baseline, self.folder.benchmarks["baseline"]):
            self._scoring.baseline()

    def evaluate(self) -> None:
        self._check_adapters()
        with self._noting_files(self.folder.trained, self.folder.benchmarks["final"]):
            self._scoring.trained()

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

    def train(self) -> None:
        key = self.plan.key("train")
        if self._is_trained(key):
            logger.info("Training had already finished.")
            return
        with running(self.plan, self.folder), listening(self._files.note):
            kind = self.plan.kind
            validation, holdout = (read_table(self.folder.split(name), "split") for name in ("validation", "holdout"))
            findings = kind.check_before_training(self.runtime) if self._checks else []
            kind.refuse_long_prompts(self.runtime, holdout)
            ledger = Ledger(kind, self.runtime, self.folder, key, self._files)
            self.folder.training.unlink(missing_ok=True)
            for _ in with_progress(run_rounds(kind, self.runtime, ledger, validation), len(ledger.metrics), kind):
                summary.mark_running(self.plan, self.folder)
                if self.watcher:
                    self.watcher([{"round": 0, **ledger.validation[0]}, *ledger.metrics])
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
        }
        write_json(folder.training, outcome)
