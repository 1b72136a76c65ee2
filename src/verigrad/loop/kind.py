"""What the loop asks of a kind of pipeline. text/ and control/ each answer it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from verigrad.config.schema import Pipeline

if TYPE_CHECKING:
    from verigrad.loop.planner import Planner
    from verigrad.loop.stages import Stages
    from verigrad.report.comparison_view import ComparisonView
    from verigrad.report.view import View


class Kind(ABC):
    config: Pipeline

    @property
    @abstractmethod
    def planner(self) -> "Planner": ...

    @property
    @abstractmethod
    def view(self) -> "View": ...

    @property
    @abstractmethod
    def comparison_view(self) -> "ComparisonView": ...

    @abstractmethod
    def rescore(self, policy: Path, split: str, overrides: Sequence[str]) -> dict[str, Any]:
        """Score a stored policy that was trained under these settings, as `verigrad evaluate` prints it."""

    @property
    @abstractmethod
    def stages(self) -> "Stages": ...
