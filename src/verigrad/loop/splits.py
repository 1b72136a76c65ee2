"""The fixed task sets of a run: solved examples, validation and hold-out."""

from verigrad.loop.plan import Plan
from verigrad.problems import FAMILIES
from verigrad.problems.source import TaskSource
from verigrad.store.parquet import write_table
from verigrad.store.run_folder import RunFolder
from verigrad.tables.columns import make_table

# No run has this seed, so every run shows the same solved examples.
_EXAMPLES_SEED = -1


def write_splits(plan: Plan, folder: RunFolder) -> None:
    config = plan.config
    families, levels = [FAMILIES[name] for name in config.tasks.families], config.tasks.levels
    source = TaskSource(families, levels)
    splits = {
        "examples": [
            task
            for family in families
            for task in TaskSource([family], levels).take("train", _EXAMPLES_SEED, config.prompt.examples)
        ],
        "validation": source.take("validation", config.seed, config.evaluation.validation_size),
        "holdout": source.take("holdout", config.seed, config.evaluation.size),
    }
    for name, tasks in splits.items():
        # No key: DVC sees that a split is unchanged only if its bytes are.
        write_table(folder.split(name), "split", make_table("split", tasks), key="")
