"""The kind of pipeline that trains a policy in a Gymnasium environment."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from verigrad.control.planner import ControlPlanner
from verigrad.control.settings import ControlPipeline
from verigrad.loop.kind import Kind
from verigrad.store.run_folder import RunFolder
from verigrad.types import Finding, Row

if TYPE_CHECKING:
    import pyarrow as pa

    from verigrad.control.runtime import ControlRuntime
    from verigrad.control.view import ControlView
    from verigrad.loop.runtime import Stages
    from verigrad.report.comparison_view import ComparisonView

logger = logging.getLogger(__name__)


class ControlKind(Kind):
    measure = "return"
    # Rewards are scaled by the statistics of the rounds before.
    filter_reads_weights = True

    def __init__(self, config: ControlPipeline) -> None:
        self.config: ControlPipeline = config

    @property
    def planner(self) -> ControlPlanner:
        return ControlPlanner(self.config)

    @property
    def view(self) -> ControlView:
        from verigrad.control.view import ControlView

        return ControlView(self.config)

    @property
    def comparison_view(self) -> ComparisonView:
        from verigrad.control.comparison_view import ControlComparisonView

        return ControlComparisonView()

    def rescore(self, stages: Stages, policy: Path, split: str, overrides: Sequence[str]) -> dict[str, Any]:
        from verigrad.control.stages import score_policy

        return score_policy(self.config, stages, policy, split, overrides)

    @property
    def stages(self) -> Stages:
        from verigrad.control.stages import CONTROL_STAGES

        return CONTROL_STAGES

    def draw_split(self, name: str) -> pa.Table:
        from verigrad.control.stages import draw_episodes

        return draw_episodes(self.config, name)

    def start(self, folder: RunFolder, stages: Stages, *, read_only: bool = False) -> ControlRuntime:
        from verigrad.control.runtime import ControlRuntime

        logger.info("Loading %s.", self.config.subject)
        return ControlRuntime(self.config, stages, folder)

    def check(self, stages: Stages) -> Iterator[Finding]:
        from verigrad.control.checks import check_environment

        return check_environment(self.config)

    def round_metrics(self, phase: str | None, drawn: Mapping[str, pa.Table], batch: pa.Table) -> Row:
        import pyarrow.compute as pc

        steps, episodes = len(drawn["rollouts"]), drawn["verdicts"]
        columns = {"mean_reward": "reward", "accuracy": "correct", "mean_length": "length"}
        means = {name: pc.mean(episodes[column]).as_py() for name, column in columns.items()}
        return {"samples": steps, "budget_used": steps, "episodes": len(episodes), **means}

    def validation_figures(self, answers: Sequence[Row]) -> Row:
        from verigrad.control.scores import score_episodes

        scores = score_episodes(answers)
        return {
            "validation_return": scores["returns"]["clean"],
            "validation_worst_return": scores["worst_return"],
            "validation_accuracy": scores["accuracy"],
            "eval/robustness": scores["robustness"],
        }

    def progress_figures(self, metrics: Row) -> Iterator[str]:
        returns = {"return": "mean_reward", "validation": "validation_return", "attacked": "validation_worst_return"}
        return (f"{label} {metrics[column]:,.1f}" for label, column in returns.items() if metrics[column] is not None)

    def score_holdout(self, runtime: ControlRuntime, round_number: int, tasks: pa.Table, policy_name: str) -> pa.Table:
        logger.info("Scoring the %s policy on %d hold-out episodes.", policy_name, len(tasks))
        # The last policy is also played at other radii.
        return runtime.stages.evaluate(runtime, round_number, tasks, policy_name, policy_name == "final")

    def results(self, folder: RunFolder, baseline: Sequence[Row], policies: Mapping[str, list[Row]]) -> Row:
        from verigrad.control.scores import diagnose_control, paired_return_gain, score_episodes
        from verigrad.loop.summary import read_curves

        scores = {name: {"round": rows[0]["round"], **score_episodes(rows)} for name, rows in policies.items()}
        gain = paired_return_gain(baseline, policies["final"])
        findings = diagnose_control(read_curves(folder, self), scores["final"], gain)
        return {"baseline": score_episodes(baseline), **scores, "gain": gain, "diagnosis": list(map(asdict, findings))}
