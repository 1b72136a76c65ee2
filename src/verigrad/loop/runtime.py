"""What the loop runs: eight stages, two of which are the same for every kind, and the runtime that they share."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import pyarrow as pa
import pyarrow.compute as pc

from verigrad.config.schema import Pipeline
from verigrad.store.tables import make_table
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

    def restore(self, tensors: dict[str, Weights]) -> Weights:
        """Go to a checkpoint's state, and return its best weights."""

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

    def sample_ahead(self, round_number: int) -> None:
        """Begin to sample this round, if that can go on while the one before it is trained."""

    def close(self) -> None: ...


def update_ema(runtime: Runtime, update: pa.Table) -> pa.Table:
    """Stage 6: move the average of the weights towards the policy, if the round changed that."""
    distance = runtime.learner.update_average(has_moved=update["updates"][0].as_py() > 0)
    return make_table("ema", [{"ema_distance": distance}])


def check_plateau(runtime: Runtime, history: pa.Table) -> pa.Table:
    """Stage 8: decide whether the validation score has stopped moving in this phase.

    `history` has `round` and the score for each round that validated, and for this one last.
    """
    settings, score = runtime.config.plateau, history.column_names[1]
    before = runtime.phase.rounds_before
    recent = history.filter(pc.field("round") >= before)[score].drop_null().to_pylist()[-settings.window :]
    latest = history.slice(len(history) - 1).to_pylist()[0]
    if len(recent) < settings.window or latest[score] is None:
        return make_table("plateau", [{"validation_range": None, "plateau": False}])
    unit = (max(map(abs, recent)) or 1) if settings.is_relative else 1
    # Rounded, so that a range of exactly the threshold is not under it by a rounding error.
    spread = round((max(recent) - min(recent)) / unit, 12)
    reached = settings.enabled and latest["round"] - before >= settings.min_rounds and spread < settings.threshold
    return make_table("plateau", [{"validation_range": spread, "plateau": reached}])
