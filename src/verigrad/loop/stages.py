"""The eight stages of a round. Each is a function from the runtime and Arrow tables to an Arrow table."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pyarrow as pa


@dataclass(frozen=True)
class Stages:
    """A kind's plain functions, or the tasks that a flow hands in for them."""

    generate_tasks: Callable[[Any, int, int], pa.Table]
    roll_out: Callable[[Any, pa.Table], pa.Table]
    verify: Callable[[Any, pa.Table, pa.Table], pa.Table]
    filter_groups: Callable[[Any, pa.Table, pa.Table, pa.Table], pa.Table]
    train: Callable[[Any, int, pa.Table], pa.Table]
    update_ema: Callable[[Any, pa.Table], pa.Table]
    evaluate: Callable[[Any, int, pa.Table, str, int], pa.Table]
    check_plateau: Callable[[Any, pa.Table], pa.Table]
