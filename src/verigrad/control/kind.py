"""The control kind."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from verigrad.control.planner import ControlPlanner
from verigrad.control.settings import ControlPipeline
from verigrad.loop.kind import Kind

if TYPE_CHECKING:
    from verigrad.control.view import ControlView
    from verigrad.loop.stages import Stages
    from verigrad.report.comparison_view import ComparisonView


class ControlKind(Kind):
    def __init__(self, config: ControlPipeline) -> None:
        self.config: ControlPipeline = config

    @property
    def planner(self) -> ControlPlanner:
        return ControlPlanner(self.config)

    @property
    def view(self) -> "ControlView":
        from verigrad.control.view import ControlView

        return ControlView(self.config)

    @property
    def comparison_view(self) -> "ComparisonView":
        from verigrad.control.comparison_view import ControlComparisonView

        return ControlComparisonView()

    def rescore(self, policy: Path, split: str, overrides: Sequence[str]) -> dict[str, Any]:
        from verigrad.control.rescore import score_policy

        return score_policy(self.config, policy, split, overrides)

    @property
    def stages(self) -> "Stages":
        from verigrad.control.stages import CONTROL_STAGES

        return CONTROL_STAGES
