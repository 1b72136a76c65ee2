"""The kind of pipeline that trains a language model."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import pyarrow as pa

from verigrad.config.pipelines_file import pinning
from verigrad.loop.kind import Fitted, Inputs, Kind
from verigrad.loop.runtime import Stages
from verigrad.loop.stopping import stop_reason
from verigrad.model.vllm.discovery import require_vllm, with_chosen_sampler
from verigrad.problems.verifiers import NEED_AN_ANSWER
from verigrad.store.parquet import read_table
from verigrad.store.run_folder import RunFolder
from verigrad.store.tables import as_first_stored
from verigrad.text import progress
from verigrad.text.fitting import fit
from verigrad.text.inputs import pin_inputs, pin_policy
from verigrad.text.settings import TextPipeline
from verigrad.text.shown_examples import WITHOUT_EXAMPLES, sees_examples_after
from verigrad.text.splits import draw_split
from verigrad.text.trained_adapter import TrainedAdapter
from verigrad.text.view import TextView
from verigrad.types import Finding, Row
from verigrad.util.hashing import digest
from verigrad.util.rows import mean_or_none

if TYPE_CHECKING:
    from verigrad.report.comparison_view import ComparisonView
    from verigrad.text.runtime import TextRuntime

logger = logging.getLogger(__name__)

_FOR_TASKS = {
    "tasks": {"families", "sources", "levels", "steps", "snapshot"},
    # Their questions are kept out of the splits.
    "retention": {"sources"},
    "prompt": {"examples"},
    "episodes": {"environment", "examples"},
    "evaluation": {"size", "validation_size"},
}
_FOR_HOLDOUT = {
    **_FOR_TASKS,
    "model": True,
    "prompt": True,
    "sampler": True,
    "episodes": True,
    "reward": True,
    "retention": True,
    "benchmarks": True,
    "evaluation": {"size", "k", "temperature"},
}
_NOT_FOR_TRAINING = {
    "evaluation": {"size", "k", "temperature", "perturbations", "epsilon"},
    "retention": {"size", "prompt", "max_new_tokens", "stop"},
    "benchmarks": True,
    "schedule": True,
    "promotion": True,
}


class TextKind(Kind):
    config: TextPipeline
    measure = "accuracy"
    packages = ("verigrad", "torch", "transformers", "peft", "pyarrow")
    sections: ClassVar = {
        "tasks": {"include": _FOR_TASKS},
        "holdout": {"include": _FOR_HOLDOUT},
        "train": {"exclude": _NOT_FOR_TRAINING},
    }
    uses_task_code = True
    progress_figures = staticmethod(progress.progress_figures)
    warn_of_losses = staticmethod(progress.warn_of_losses)

    @property
    def sources(self) -> list[str]:
        # A pipeline that lists none trains on every family that there is.
        return [entry.label for entry in self.config.tasks.entries]

    def settings(self, step: str) -> dict[str, Any]:
        config = self.config
        settings = super().settings(step)
        settings.get("sampler", {}).pop("vllm", None)
        for key in ("retry_seconds", "concurrency"):
            settings.get("reward", {}).pop(key, None)
        if step == "holdout" and config.perturbations:
            settings["evaluation"]["epsilon"] = config.evaluation.epsilon
            settings["perturbations"] = config.perturbations
        if step == "tasks" and config.prompt.columns:
            # They are read as parts of a file's tasks.
            settings["columns"] = list(config.prompt.columns)
        if step == "tasks" and not all(entry.is_generated for entry in config.tasks.entries):
            # With any of these, a file's rows that have no answer are in no split.
            settings["needing_answers"] = sorted({each.name for each in config.reward.verifiers} & set(NEED_AN_ANSWER))
        answers = (phase.algorithm.given for phase in config.by_phase.values())
        if step == "train" and any(given and given.path for given in answers):
            # Given answers to hold-out tasks are left out of training.
            settings["evaluation"]["size"] = config.evaluation.size
        return settings

    def pin_files(self) -> Inputs:
        return pin_inputs(self.config)

    def pin(self) -> tuple[TextPipeline, str | None]:
        config = with_chosen_sampler(self.config)
        if config.sampler.name == "vllm" and not config.sampler.vllm.urls:
            with pinning("sampler", "name"):
                require_vllm(config.sampler.vllm.command)
        return pin_policy(config)

    def fit(self, fixed: Sequence[str]) -> tuple[TextPipeline, Fitted]:
        return fit(self.config, fixed)

    def changed_weights(self, parent: str | None) -> str | None:
        config, now = pin_policy(self.config)
        if now != parent:
            return config.lora.start
        return None if config.model.revision == self.config.model.revision else config.model.name

    def lineage(self, folder: RunFolder, rounds: int, parent: str | None) -> dict[str, Any]:
        data: dict[str, Any] = {"tasks_drawn": 0, "tasks": None}
        for number in range(1, rounds + 1):
            tasks = read_table(folder.round_table("tasks", number), "tasks").to_pylist()
            data["tasks_drawn"] += len(tasks)
            data["tasks"] = digest(data["tasks"] or "", as_first_stored(tasks))
        for name in ("examples", "validation"):
            data[name] = digest(as_first_stored(read_table(folder.split(name), "split").to_pylist()))
        lineage = {"parent": parent and {"adapter": self.config.lora.start, "weights": parent}, "data": data}
        return lineage if sees_examples_after(self.config, folder, rounds) else {**lineage, WITHOUT_EXAMPLES: True}

    @property
    def view(self) -> TextView:
        return TextView(self.config)

    @property
    def comparison_view(self) -> ComparisonView:
        from verigrad.text.comparison_view import TextComparisonView

        return TextComparisonView(self.config)

    def rescore(self, stages: Stages, policy: Path, split: str, overrides: Sequence[str]) -> dict[str, Any]:
        from verigrad.text.rescore import score_policy

        adapter = TrainedAdapter.read(policy, self.config)
        return score_policy(adapter.pinned(overrides), stages, adapter.lineage["pipeline"], split, adapter)

    @property
    def stages(self) -> Stages:
        from verigrad.text.stages import TEXT_STAGES

        return TEXT_STAGES

    def draw_split(self, name: str) -> pa.Table:
        return draw_split(self.config, name)

    def prompts_of(self, tasks: pa.Table) -> set[tuple[str, str | None]]:
        return set(zip(tasks["question"].to_pylist(), tasks["messages"].to_pylist(), strict=True))

    def start(self, folder: RunFolder, stages: Stages, *, read_only: bool = False) -> TextRuntime:
        from verigrad.text.runtime import TextRuntime

        examples = read_table(folder.split("examples"), "split").to_pylist()
        return TextRuntime(self.config, stages, examples, folder, read_only=read_only)

    def check(self, stages: Stages) -> Iterator[Finding]:
        from verigrad.text.checks.everything import check_pipeline

        return check_pipeline(self.config, stages)

    def check_before_training(self, runtime: TextRuntime) -> list[Finding]:
        from verigrad.text.checks.everything import check_before_training

        return check_before_training(self.config, runtime.judge)

    def check_after_training(self, runtime: TextRuntime, folder: RunFolder, metrics: Sequence[Row]) -> list[Finding]:
        from verigrad.text.checks.teacher import check_feedback_after_training

        return list(check_feedback_after_training(runtime, folder, metrics, stop_reason(self, metrics) or "rounds"))

    def check_lengths(self, runtime: TextRuntime, validation: pa.Table, holdout: pa.Table) -> list[Finding]:
        from verigrad.text.checks.lengths import check_lengths, warn_of

        findings = list(check_lengths(runtime, validation, holdout))
        warn_of(findings)
        return findings

    def answer_as_stored(self, runtime: TextRuntime, stored: pa.Table) -> None:
        # A validation has one greedy answer a task that it asked, in the order of its groups.
        rows = enumerate(row for row in stored.to_pylist() if row["stop_reason"] != "long_prompt")
        runtime.player.recorded = {(row.get("group", number), row["sample"]): row for number, row in rows}

    def round_metrics(self, phase: str | None, drawn: Mapping[str, pa.Table], batch: pa.Table) -> Row:
        from verigrad.text.stages import sampling_metrics

        return sampling_metrics(self.config.in_phase(phase), **drawn, batch=batch)

    def validation_figures(self, answers: Sequence[Row]) -> Row:
        return {"validation_accuracy": mean_or_none(row["correct"] for row in answers if row["greedy"])}

    def lack_of_signal(self, phase: str | None, earlier: Sequence[Row], own: Sequence[Row]) -> str | None:
        return progress.lack_of_signal(self.config.in_phase(phase), earlier, own)

    def stop_message(self, reason: str, rounds: int) -> str:
        if reason in progress.STOP_MESSAGES:
            return progress.STOP_MESSAGES[reason].format(rounds=rounds, idle=progress.patience_of(self.config))
        return super().stop_message(reason, rounds)

    def score_holdout(self, runtime: TextRuntime, round_number: int, tasks: pa.Table, policy_name: str) -> pa.Table:
        logger.info("Scoring the %s policy on %d hold-out tasks.", policy_name, len(tasks))
        asking = runtime.as_after(round_number)
        return runtime.stages.evaluate(asking, round_number, tasks, policy_name, self.config.evaluation.k)

    @property
    def scores_further(self) -> bool:
        return bool(self.config.retention.sources or self.config.benchmarks.sets or self.config.perturbations)

    def further_answers(self, runtime: TextRuntime, round_number: int, holdout: pa.Table, policy_name: str) -> pa.Table:
        from verigrad.text.results import further_answers

        return further_answers(runtime.as_after(round_number), holdout, policy_name, round_number)

    def results(self, folder: RunFolder, baseline: Sequence[Row], policies: Mapping[str, list[Row]]) -> Row:
        from verigrad.text.results import results

        return results(self, self.config, folder, baseline, policies)
