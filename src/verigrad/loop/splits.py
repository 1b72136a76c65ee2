"""The fixed task sets of a run: solved examples, validation and hold-out."""

from typing import Any

import pyarrow as pa

from verigrad.config.control import ControlPipeline
from verigrad.config.schema import Pipeline
from verigrad.errors import InputError
from verigrad.loop.plan import Plan
from verigrad.problems.source import TaskSource
from verigrad.sources.mix import task_source
from verigrad.store.parquet import write_table
from verigrad.store.run_folder import RunFolder
from verigrad.tables.columns import make_table

# No run has this seed, so every run shows the same solved examples.
_EXAMPLES_SEED = -1


def draw_split(config: Pipeline, name: str) -> pa.Table:
    source, sizes = task_source(config), config.evaluation
    if name == "examples":
        alone = (TaskSource([each], source.levels) for each in source.sources)
        drawn = [task for each in alone for task in each.take("train", _EXAMPLES_SEED, config.prompt.examples)]
        # A small file repeats itself, and a task with no answer is no example.
        tasks = list({task["id"]: task for task in drawn if task["answer"]}.values())
    elif name == "validation":
        tasks = source.take("validation", config.evaluation_seed, sizes.validation_size)
    else:
        tasks = source.take("holdout", config.evaluation_seed, sizes.size)
    if not tasks and name != "examples":
        names = ", ".join(each.name for each in source.sources)
        raise InputError(f"{names}: no row is in the {name} split, which takes about one in eight. Add rows.")
    return make_table("split", tasks)


def draw_episodes(config: ControlPipeline, name: Any) -> pa.Table:
    """The seeds that they start from. `examples` is empty, and is there because DVC needs every output."""
    from verigrad.control.environment import episode_seed

    size = {"validation": config.evaluation.validation_size, "holdout": config.evaluation.size}.get(name, 0)
    rows = ({"id": f"{name}-{i}", "seed": episode_seed(name, config.evaluation_seed, i)} for i in range(size))
    return make_table("split", rows, "control")


def write_splits(plan: Plan, folder: RunFolder) -> None:
    config = plan.config
    splits = {
        name: draw_split(config, name) if isinstance(config, Pipeline) else draw_episodes(config, name)
        for name in ("examples", "validation", "holdout")
    }
    for name, tasks in splits.items():
        # No key: DVC sees that a split is unchanged only if its bytes are.
        write_table(folder.split(name), "split", tasks, key="")
