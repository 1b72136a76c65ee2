"""Stage 1: draw a round's tasks."""

import pyarrow as pa

from verigrad.hashing import derive_seed
from verigrad.stages.runtime import Runtime
from verigrad.tables.columns import make_table


def generate_tasks(runtime: Runtime, round_number: int, draw: int) -> pa.Table:
    """`draw` counts from zero within the round, and rises when the filter asks for a refill."""
    count = runtime.config.training.prompts_per_round
    tasks = runtime.source.take(
        "train",
        derive_seed(runtime.config.training_seed, draw),
        count,
        # The position sets the family and level, so small rounds take turns at them.
        start=(round_number - 1 + draw) * count,
        exclude=[example["id"] for example in runtime.examples],
        level=runtime.ladder.level if runtime.ladder else None,
    )
    rows = ({"round": round_number, "group": group, **task} for group, task in enumerate(tasks, start=draw * count))
    return make_table("tasks", rows)
