"""The eight stages of a round. Each is a function from the runtime and Arrow tables to an Arrow table."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from verigrad.stages import ema, evaluation, filtering, generation, plateau, rollout, training, verification


@dataclass(frozen=True)
class Stages:
    """A language model's plain functions, unless a control pipeline hands in its own, or a flow its tasks."""

    generate_tasks: Callable[[Any, int, int], pa.Table] = generation.generate_tasks
    roll_out: Callable[[Any, pa.Table], pa.Table] = rollout.roll_out
    verify: Callable[[Any, pa.Table, pa.Table], pa.Table] = verification.verify
    filter_groups: Callable[[Any, pa.Table, pa.Table, pa.Table], pa.Table] = filtering.filter_groups
    train: Callable[[Any, int, pa.Table], pa.Table] = training.train
    update_ema: Callable[[Any, pa.Table], pa.Table] = ema.update_ema
    evaluate: Callable[[Any, int, pa.Table, str, int], pa.Table] = evaluation.evaluate
    check_plateau: Callable[[Any, pa.Table], pa.Table] = plateau.check_plateau
