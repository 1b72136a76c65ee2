"""The kind of pipeline that trains a language model."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from verigrad.loop.kind import Kind
from verigrad.store.files import read_json
from verigrad.store.run_folder import RunFolder
from verigrad.text import progress
from verigrad.text.planner import TextPlanner
from verigrad.text.settings import TextPipeline
from verigrad.types import Finding, Row
from verigrad.util.rows import mean_or_none

if TYPE_CHECKING:
    import pyarrow as pa

    from verigrad.loop.runtime import Stages
    from verigrad.report.comparison_view import ComparisonView
    from verigrad.text.runtime import TextRuntime
    from verigrad.text.view import TextView

logger = logging.getLogger(__name__)


class TextKind(Kind):
    measure = "accuracy"

    def __init__(self, config: TextPipeline) -> None:
        self.config: TextPipeline = config

    @property
    def planner(self) -> TextPlanner:
        return TextPlanner(self.config)

    @property
    def view(self) -> TextView:
        from verigrad.text.view import TextView

        return TextView(self.config)

    @property
    def comparison_view(self) -> ComparisonView:
        from verigrad.text.comparison_view import TextComparisonView

        return TextComparisonView(self.config)

    def rescore(self, stages: Stages, policy: Path, split: str, overrides: Sequence[str]) -> dict[str, Any]:
        from verigrad.text.rescore import score_policy
        from verigrad.text.trained_adapter import TrainedAdapter

        adapter = TrainedAdapter.read(policy, self.config)
        return score_policy(adapter.pinned(overrides), stages, adapter.lineage["pipeline"], split, adapter)

    @property
    def stages(self) -> Stages:
        from verigrad.text.stages import TEXT_STAGES

        return TEXT_STAGES

    def draw_split(self, name: str) -> pa.Table:
        from verigrad.text.splits import draw_split

        return draw_split(self.config, name)

    def prompts_of(self, tasks: pa.Table) -> set[tuple[str, str | None]]:
        return set(zip(tasks["question"].to_pylist(), tasks["messages"].to_pylist(), strict=True))

    def start(self, folder: RunFolder, stages: Stages, *, read_only: bool = False) -> TextRuntime:
        from verigrad.store.parquet import read_table
        from verigrad.text.runtime import TextRuntime

        examples = read_table(folder.split("examples"), "split").to_pylist()
        return TextRuntime(self.config, stages, examples, folder, read_only=read_only)

    def check(self, stages: Stages) -> Iterator[Finding]:
        from verigrad.text.checks.everything import check_pipeline

        return check_pipeline(self.config, stages)

    def check_before_training(self, runtime: TextRuntime) -> list[Finding]:
        from verigrad.text.checks.everything import check_before_training

        return check_before_training(self.config, runtime.judge)

    def refuse_long_prompts(self, runtime: TextRuntime, holdout: pa.Table) -> None:
        from verigrad.text.results import refuse_long_prompts

        refuse_long_prompts(runtime, holdout)

    def round_metrics(self, phase: str | None, drawn: Mapping[str, pa.Table], batch: pa.Table) -> Row:
        from verigrad.text.stages import sampling_metrics

        return sampling_metrics(self.config.in_phase(phase), **drawn, batch=batch)

    def validation_figures(self, answers: Sequence[Row]) -> Row:
        return {"validation_accuracy": mean_or_none(row["correct"] for row in answers if row["greedy"])}

    def progress_figures(self, metrics: Row) -> Iterator[str]:
        return progress.progress_figures(metrics)

    def warn_of_losses(self, metrics: Row) -> None:
        progress.warn_of_losses(metrics)

    def lack_of_signal(self, phase: str | None, earlier: Sequence[Row], own: Sequence[Row]) -> str | None:
        return progress.lack_of_signal(self.config.in_phase(phase), earlier, own)

    def stop_message(self, reason: str, rounds: int) -> str:
        if reason in progress.STOP_MESSAGES:
            return progress.STOP_MESSAGES[reason].format(rounds=rounds, idle=progress.patience_of(self.config))
        return super().stop_message(reason, rounds)

    def score_holdout(self, runtime: TextRuntime, round_number: int, tasks: pa.Table, policy_name: str) -> pa.Table:
        logger.info("Scoring the %s policy on %d hold-out tasks.", policy_name, len(tasks))
        return runtime.stages.evaluate(runtime, round_number, tasks, policy_name, self.config.evaluation.k)

    @property
    def scores_further(self) -> bool:
        return bool(self.config.retention.sources or self.config.benchmarks.sets or self.config.perturbations)

    def further_answers(self, runtime: TextRuntime, round_number: int, holdout: pa.Table, policy_name: str) -> pa.Table:
        from verigrad.text.results import further_answers

        return further_answers(runtime, holdout, policy_name, round_number)

    def results(self, folder: RunFolder, baseline: Sequence[Row], policies: Mapping[str, list[Row]]) -> Row:
        from verigrad.text.results import results

        return results(self, self.config, folder, read_json(folder.training), baseline, policies)
