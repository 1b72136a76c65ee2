"""Score the policy before and after training. Each skips what the folder already holds under the same key."""

import logging
import time
from collections.abc import Callable
from pathlib import Path

import pyarrow as pa

from verigrad.envs.sources.benchmarks import as_benchmarks_are_asked, benchmark_tasks
from verigrad.envs.sources.retention_sets import retention_sets
from verigrad.loop import summary
from verigrad.loop.plan import Plan
from verigrad.loop.runtimes import AnyRuntime
from verigrad.loop.stages import Stages
from verigrad.loop.summary import running
from verigrad.model.pinning import pin_adapter
from verigrad.store.files import read_json, write_json
from verigrad.store.parquet import key_of, read_table, write_table
from verigrad.store.run_folder import RunFolder
from verigrad.store.tables import make_table
from verigrad.text.evaluation.retention import marked
from verigrad.text.perturbed import evaluate_perturbed
from verigrad.text.runtime import Runtime
from verigrad.text.settings import TextPipeline
from verigrad.types import Row, Weights
from verigrad.util.hashing import digest

logger = logging.getLogger(__name__)


class Scoring:
    def __init__(self, plan: Plan, folder: RunFolder, stages: Stages, runtime: Callable[[], AnyRuntime]) -> None:
        """`runtime` loads the model, so it is called only for what has yet to be scored."""
        self.plan, self.folder, self.stages, self._runtime = plan, folder, stages, runtime
        self._adapters = plan.config.saved_policies

    def refuse_long_prompts(self) -> None:
        """And a benchmark that cannot be read. Call it before training, whose rounds the cure might cost."""
        if not isinstance(runtime := self._runtime(), Runtime):
            return
        asked, config = [(runtime, self._holdout())], runtime.pipeline
        if config.benchmarks.sets:
            asked.append((runtime.asking(as_benchmarks_are_asked(config)), benchmark_tasks(config)))
        if config.retention.sources:
            sets = retention_sets(config)
            asked.append((runtime.asking(sets.config, sets.examples), sets.tasks))
        for asking, tasks in asked:
            for task in tasks.to_pylist():
                asking.prompt_ids(task)

    def baseline(self) -> None:
        key = self.plan.key("holdout")
        if not self._is_scored(self.folder.baseline, key):
            with running(self.plan, self.folder):
                table, seconds = self._score_holdout("baseline", 0, self._runtime().policy.initial_weights)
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
                weights = self._runtime().read_weights(self.folder.adapters[name])
                tables[name], seconds[name] = self._score_holdout(name, number, weights)
        self._store_scores(self.folder.trained, pa.concat_tables(map(tables.get, self._adapters)), seconds, key)

    def _score_holdout(self, name: str, number: int, weights: Weights) -> tuple[pa.Table, float]:
        """The answers, and the seconds that each took."""
        tasks, runtime, config = self._holdout(), self._runtime(), self.plan.config
        # A language model also samples answers, and the last control policy is also played at other radii.
        unit, more = (
            ("tasks", config.evaluation.k) if isinstance(config, TextPipeline) else ("episodes", name == "final")
        )
        logger.info("Scoring the %s policy on %d hold-out %s.", name, len(tasks), unit)
        started = time.perf_counter()
        with runtime.policy.using(weights):
            table = self.stages.evaluate(runtime, number, tasks, name, more)
        return table, (time.perf_counter() - started) / len(table)

    def _score_further(self, name: str, number: int, key: str) -> None:
        """Retention sets, benchmarks and perturbations. With none the table is empty, as DVC needs it to exist."""
        path, config, answers = self.folder.benchmarks[name], self.plan.config, make_table("evaluation", [])
        if path.exists() and key_of(read_table(path, "evaluation")) == key:
            return
        if isinstance(config, TextPipeline) and (
            config.retention.sources or config.benchmarks.sets or config.perturbations
        ):
            with running(self.plan, self.folder):
                runtime = self._runtime()
                assert isinstance(runtime, Runtime)
                weights = runtime.read_weights(self.folder.adapters[name]) if number else runtime.policy.initial_weights
                with runtime.policy.using(weights):
                    answers = _further_answers(runtime, self.stages, self._holdout(), name, number)
        write_table(path, "evaluation", answers, key)

    def _is_scored(self, path: Path, key: str) -> bool:
        return path.exists() and self.folder.timing_of(path).exists() and key_of(read_table(path, "evaluation")) == key

    def _store_scores(self, path: Path, table: pa.Table, seconds: dict[str, float], key: str) -> None:
        write_json(self.folder.timing_of(path), {"seconds_per_answer": seconds})
        write_table(path, "evaluation", table, key)

    def _holdout(self) -> pa.Table:
        return read_table(self.folder.split("holdout"), "split")


def answer_retention_sets(runtime: Runtime, stages: Stages, name: str, number: int) -> list[Row]:
    sets = retention_sets(runtime.pipeline)
    logger.info("Scoring the %s policy on %d retention tasks.", name, len(sets.tasks))
    return list(stages.evaluate(runtime.asking(sets.config, sets.examples), number, sets.tasks, name, 0).to_pylist())


def _further_answers(runtime: Runtime, stages: Stages, holdout: pa.Table, name: str, number: int) -> pa.Table:
    config, tables = runtime.pipeline, []
    if config.retention.sources:
        tables.append(make_table("evaluation", map(marked, answer_retention_sets(runtime, stages, name, number))))
    if config.benchmarks.sets:
        tasks = benchmark_tasks(config)
        logger.info("Scoring the %s policy on %d benchmark tasks.", name, len(tasks))
        asking = runtime.asking(as_benchmarks_are_asked(config))
        tables.append(stages.evaluate(asking, number, tasks, name, config.evaluation.k))
    if config.perturbations:
        logger.info("Scoring the %s policy on the hold-out, perturbed: %s.", name, ", ".join(config.perturbations))
        tables.append(evaluate_perturbed(runtime, holdout, lambda by, own: stages.evaluate(by, number, own, name, 0)))
    return pa.concat_tables(tables)
