"""The fixed task sets of a run: solved examples, validation and hold-out."""

from contextlib import suppress
from typing import Any

import pyarrow as pa

from verigrad.control.settings import ControlPipeline
from verigrad.envs.sources.locate import Snapshot
from verigrad.envs.sources.mix import task_source
from verigrad.envs.sources.task_rows import NoRowsError
from verigrad.loop.other_run import key_of_training
from verigrad.loop.plan import Plan
from verigrad.problems.task_source import EXAMPLES_SEED, TaskSource
from verigrad.store.parquet import key_of, read_table, write_table
from verigrad.store.run_folder import RunFolder
from verigrad.store.schemas import TableError
from verigrad.store.stored_rounds import read_whole_table
from verigrad.store.tables import make_table
from verigrad.text.settings import TextPipeline
from verigrad.util.errors import InputError

# A question, and the conversation that it ends.
Prompt = tuple[str, str | None]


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


def draw_episodes(config: ControlPipeline, name: Any) -> pa.Table:
    """The seeds that they start from. `examples` is empty, and is there because DVC needs every output."""
    from verigrad.control.simulation import episode_seed

    size = {"validation": config.evaluation.validation_size, "holdout": config.evaluation.size}.get(name, 0)
    rows = ({"id": f"{name}-{i}", "seed": episode_seed(name, config.evaluation_seed, i)} for i in range(size))
    return make_table("split", rows, "control")


def split_for(plan: Plan, folder: RunFolder, name: str) -> pa.Table:
    """A run with finished rounds keeps the one that it has, since other code might draw other tasks."""
    config, path, goes_on = plan.config, folder.split(name), key_of_training(folder) == plan.key("train")
    if goes_on and path.exists():
        # A damaged one is drawn again.
        with suppress(TableError):
            if key_of(stored := read_table(path, "split")) == plan.split_key(name):
                return stored
    if isinstance(config, ControlPipeline):
        return draw_episodes(config, name)
    assert isinstance(config, TextPipeline)
    drawn = draw_split(config, name)
    if goes_on and name != "examples":
        refuse_leak(prompts_of(drawn), read_whole_table(folder, "tasks"), folder)
    return drawn


def write_splits(plan: Plan, folder: RunFolder) -> None:
    splits = {name: split_for(plan, folder, name) for name in ("examples", "validation", "holdout")}
    for name, tasks in splits.items():
        write_table(folder.split(name), "split", tasks, plan.split_key(name))


def prompts_of(tasks: pa.Table) -> set[Prompt]:
    return set(zip(tasks["question"].to_pylist(), tasks["messages"].to_pylist(), strict=True))


def refuse_leak(held_back: set[Prompt], trained_on: pa.Table, folder: RunFolder) -> None:
    """One code never puts a question in two splits, but a run's splits and its rounds may come from two."""
    if leaked := held_back & prompts_of(trained_on):
        raise InputError(
            f"{folder.path}: the question {min(question for question, _ in leaked)!r:.80} would be both trained on and "
            "held back, since the code that draws tasks has changed. Go back to that code, or start in another folder."
        )
