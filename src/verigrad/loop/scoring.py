"""Score the policy before and after training. Each skips what the folder already holds under the same key."""

import logging
import time
from collections.abc import Callable
from pathlib import Path

import pyarrow as pa

from verigrad.loop import summary
from verigrad.loop.plan import Plan
from verigrad.loop.runtime import Runtime
from verigrad.loop.summary import running
from verigrad.model.pinning import pin_adapter
from verigrad.store.files import read_json, write_json
from verigrad.store.parquet import key_of, read_table, write_table
from verigrad.store.run_folder import RunFolder
from verigrad.store.tables import make_table
from verigrad.types import Weights
from verigrad.util.hashing import digest

logger = logging.getLogger(__name__)


class Scoring:
    def __init__(self, plan: Plan, folder: RunFolder, runtime: Callable[[], Runtime]) -> None:
        """`runtime` is called only for what has yet to be scored."""
        self.plan, self.folder, self._runtime = plan, folder, runtime
        self._adapters = plan.config.saved_policies

    def baseline(self) -> None:
        key = self.plan.key("holdout")
        if not self._is_scored(self.folder.baseline, key):
            with running(self.plan, self.folder):
                table, seconds = self._score_holdout("baseline", 0, self._runtime().learner.policy.initial_weights)
                self._store_scores(self.folder.baseline, table, {"baseline": seconds}, key)
        self._score_further("baseline", 0, key)

    def trained(self) -> None:
        folder, training = self.folder, read_json(self.folder.training)
        weights = [pin_adapter(folder.adapters[name]) for name in self._adapters]
        key = digest(self.plan.key("holdout", "train"), training["rounds"], training["best_round"], weights)
        baseline = read_table(folder.baseline, "evaluation")
        if not self._is_scored(folder.trained, key):
            with running(self.plan, self.folder):
                self._score_trained(baseline, training["rounds"], training["best_round"], key)
        self._score_further("final", training["rounds"], key)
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
                weights = self._runtime().learner.read_weights(self.folder.adapters[name])
                tables[name], seconds[name] = self._score_holdout(name, number, weights)
        self._store_scores(self.folder.trained, pa.concat_tables(map(tables.get, self._adapters)), seconds, key)

    def _score_holdout(self, name: str, number: int, weights: Weights) -> tuple[pa.Table, float]:
        """The answers, and the seconds that each took."""
        tasks, runtime = self._holdout(), self._runtime()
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
                runtime = self._runtime()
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
