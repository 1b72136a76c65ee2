"""The text kind."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from verigrad.loop.kind import Kind
from verigrad.text.planner import TextPlanner
from verigrad.text.settings import TextPipeline

if TYPE_CHECKING:
    from verigrad.loop.stages import Stages
    from verigrad.report.comparison_view import ComparisonView
    from verigrad.text.view import TextView


class TextKind(Kind):
    def __init__(self, config: TextPipeline) -> None:
        self.config: TextPipeline = config

    @property
    def planner(self) -> TextPlanner:
        return TextPlanner(self.config)

    @property
    def view(self) -> "TextView":
        from verigrad.text.view import TextView

        return TextView(self.config)

    @property
    def comparison_view(self) -> "ComparisonView":
        from verigrad.text.comparison_view import TextComparisonView

        return TextComparisonView(self.config)

    def rescore(self, policy: Path, split: str, overrides: Sequence[str]) -> dict[str, Any]:
        from verigrad.text.rescore import score_policy
        from verigrad.text.trained_adapter import TrainedAdapter

        adapter = TrainedAdapter.read(policy, self.config)
        return score_policy(adapter.pinned(overrides), adapter.lineage["pipeline"], split, adapter)

    @property
    def stages(self) -> "Stages":
        from verigrad.text.stages import TEXT_STAGES

        return TEXT_STAGES
