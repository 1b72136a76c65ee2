"""The kind of pipeline that trains a policy in a Gymnasium environment."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import pyarrow as pa
import pyarrow.compute as pc

from verigrad.config.pipelines_file import pinning
from verigrad.control.scores import diagnose_control, paired_return_gain, score_episodes
from verigrad.control.settings import ControlPipeline
from verigrad.control.view import ControlView
from verigrad.loop.kind import Inputs, Kind
from verigrad.loop.runtime import Stages
from verigrad.loop.summary import read_curves
from verigrad.report.comparison_view import ComparisonView
from verigrad.store.run_folder import RunFolder
from verigrad.types import Finding, Row
from verigrad.util.user_code import file_of, names_function, pin_code

if TYPE_CHECKING:
    from verigrad.control.runtime import ControlRuntime

logger = logging.getLogger(__name__)


class ControlKind(Kind):
    config: ControlPipeline
    measure = "return"
    packages = tuple(filter(find_spec, ("verigrad", "torch", "numpy", "pyarrow", "gymnasium", "mujoco")))
    sections: ClassVar = {
        "tasks": {"include": {"evaluation": {"size", "validation_size"}}},
        "holdout": {"include": {"environment": True, "model": True, "evaluation": {"size", "epsilon", "radii"}}},
        "train": {"exclude": {"evaluation": {"size", "radii"}}},
    }
    # Rewards are scaled by the statistics of the rounds before.
    filter_reads_weights = True

    def settings(self, step: str) -> dict[str, Any]:
        # The untrained networks depend on the run's own seed.
        return super().settings(step) | ({"weights_seed": self.config.seed} if step == "holdout" else {})

    def pin_files(self) -> Inputs:
        """The environment is made too, so that a fault is found before anything is written."""
        from verigrad.control.simulation import Simulation

        name = self.config.environment.name
        with pinning("environment", "name"):
            Simulation(self.config.environment).close()
            files = {str(file_of(name)): pin_code(name)} if names_function(name) else {}
        return {"tasks": files, "reward": {}, "benchmarks": {}, "algorithm": {}}

    def lineage(self, folder: RunFolder, rounds: int, parent: str | None) -> dict[str, Any]:
        return {"parent": None, "data": {"steps": rounds * self.config.samples_a_draw}}

    @property
    def view(self) -> ControlView:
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
        from verigrad.control.simulation import check_environment

        return check_environment(self.config)

    def round_metrics(self, phase: str | None, drawn: Mapping[str, pa.Table], batch: pa.Table) -> Row:
        steps, episodes = len(drawn["rollouts"]), drawn["verdicts"]
        columns = {"mean_reward": "reward", "accuracy": "correct", "mean_length": "length"}
        means = {name: pc.mean(episodes[column]).as_py() for name, column in columns.items()}
        return {"samples": steps, "budget_used": steps, "episodes": len(episodes), **means}

    def validation_figures(self, answers: Sequence[Row]) -> Row:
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
        scores = {name: {"round": rows[0]["round"], **score_episodes(rows)} for name, rows in policies.items()}
        gain = paired_return_gain(baseline, policies["final"])
        findings = diagnose_control(read_curves(folder, self), scores["final"], gain)
        return {"baseline": score_episodes(baseline), **scores, "gain": gain, "diagnosis": list(map(asdict, findings))}
