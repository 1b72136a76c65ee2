"""What the loop runs: eight stages, and the runtime that they share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import pyarrow as pa

from verigrad.config.schema import Pipeline
from verigrad.types import PhaseStart, Row, Weights

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Stages:
    """Functions from the runtime and Arrow tables to an Arrow table: a kind's own, or a flow's tasks."""

    generate_tasks: Callable[[Any, int, int], pa.Table]
    roll_out: Callable[[Any, pa.Table], pa.Table]
    verify: Callable[[Any, pa.Table, pa.Table], pa.Table]
    filter_groups: Callable[[Any, pa.Table, pa.Table, pa.Table], pa.Table]
    train: Callable[[Any, int, pa.Table], pa.Table]
    update_ema: Callable[[Any, pa.Table], pa.Table]
    evaluate: Callable[[Any, int, pa.Table, str, int], pa.Table]
    check_plateau: Callable[[Any, pa.Table], pa.Table]


class AnyLearner(Protocol):
    """All that training changes."""

    # It has `parameters`, `initial_weights`, `weights()`, `using(weights)` and `save(folder)`.
    policy: Any
    config: Any
    # The number of optimiser steps so far.
    version: int
    average: Weights | None

    @property
    def device(self) -> "torch.device": ...

    def update_average(self, *, has_moved: bool) -> float | None: ...

    def checkpoint(self) -> dict[str, Weights]: ...

    def restore(self, tensors: dict[str, Weights]) -> None: ...

    def read_weights(self, folder: Path) -> Weights: ...

    def describe(self) -> Row: ...


class Runtime(Protocol):
    """What stays in memory from stage to stage."""

    stages: Stages
    phase: PhaseStart

    @property
    def config(self) -> Pipeline:
        """The settings of the phase that it is in."""

    @property
    def learner(self) -> AnyLearner: ...

    def enter(self, phase: PhaseStart) -> None:
        """Get ready to train in this phase."""

    def note_validation(self, round_number: int, answers: Sequence[Row]) -> list[str]:
        """Let a validation steer the tasks, and say what changed."""

    def sample_ahead(self, round_number: int) -> None:
        """Begin to sample this round, if that can go on while the one before it is trained."""

    def close(self) -> None: ...
