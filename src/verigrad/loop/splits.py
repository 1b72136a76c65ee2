"""The fixed task sets of a run: solved examples, validation and hold-out."""

import pyarrow as pa

from verigrad.config.schema import Pipeline
from verigrad.loop.plan import Plan
from verigrad.problems import FAMILIES
from verigrad.problems.source import TaskSource
from verigrad.store.parquet import write_table
from verigrad.store.run_folder import RunFolder
from verigrad.tables.columns import make_table

# No run has this seed, so every run shows the same solved examples.
_EXAMPLES_SEED = -1


def draw_split(config: Pipeline, name: str) -> pa.Table:
    families, levels = [FAMILIES[family] for family in config.tasks.families], config.tasks.levels
    if name == "examples":
        sources = (TaskSource([family], levels) for family in families)
        tasks = [task for source in sources for task in source.take("train", _EXAMPLES_SEED, config.prompt.examples)]
    elif name == "validation":
        tasks = TaskSource(families, levels).take("validation", config.seed, config.evaluation.validation_size)
    else:
        tasks = TaskSource(families, levels).take("holdout", config.seed, config.evaluation.size)
    return make_table("split", tasks)


def write_splits(plan: Plan, folder: RunFolder) -> None:
    splits = {name: draw_split(plan.config, name) for name in ("examples", "validation", "holdout")}
    for name, tasks in splits.items():
        # No key: DVC sees that a split is unchanged only if its bytes are.
        write_table(folder.split(name), "split", tasks, key="")
