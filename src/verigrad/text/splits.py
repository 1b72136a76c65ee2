"""Draw a text run's solved examples, validation tasks and hold-out."""

import pyarrow as pa

from verigrad.envs.sources.locate import Snapshot
from verigrad.envs.sources.mix import task_source
from verigrad.envs.sources.task_rows import NoRowsError
from verigrad.problems.task_source import EXAMPLES_SEED, TaskSource
from verigrad.store.parquet import read_table
from verigrad.store.tables import make_table
from verigrad.text.settings import TextPipeline


def draw_split(config: TextPipeline, name: str) -> pa.Table:
    source, sizes = task_source(config), config.evaluation
    if name == "examples" and config.tasks.snapshot and (kept := Snapshot(config.tasks.snapshot).examples).exists():
        tasks = read_table(kept, "split").to_pylist()
    elif name == "examples":
        alone = (TaskSource([each], source.levels) for each in source.sources)
        drawn = [task for each in alone for task in each.take("train", EXAMPLES_SEED, config.prompt.examples)]
        # A small file repeats itself, and a task with no answer is no example.
        tasks = list({task["id"]: task for task in drawn if task["answer"]}.values())
    elif name == "validation":
        tasks = source.take("validation", config.evaluation_seed, sizes.validation_size)
    else:
        tasks = source.take("holdout", config.evaluation_seed, sizes.size)
    if not tasks and name != "examples":
        names = ", ".join(each.name for each in source.sources)
        raise NoRowsError(f"{names}: no row is in the {name} split. Add rows, or raise the source's {name}_share.")
    return make_table("split", tasks)
