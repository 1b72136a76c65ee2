"""The fixed task sets of a run: solved examples, validation and hold-out."""

from contextlib import suppress

import pyarrow as pa

from verigrad.loop.other_run import key_of_training
from verigrad.loop.plan import Plan
from verigrad.store.files import TableError
from verigrad.store.parquet import key_of, read_table, read_whole_table, write_table
from verigrad.store.run_folder import RunFolder
from verigrad.util.errors import InputError


def split_for(plan: Plan, folder: RunFolder, name: str) -> pa.Table:
    """A run with finished rounds keeps the one that it has, since other code might draw other tasks."""
    path, goes_on = folder.split(name), key_of_training(folder) == plan.key("train")
    if goes_on and path.exists():
        # A damaged one is drawn again.
        with suppress(TableError):
            if key_of(stored := read_table(path, "split")) == plan.split_key(name):
                return stored
    drawn = plan.kind.draw_split(name)
    held_back = plan.kind.prompts_of(drawn)
    if goes_on and name != "examples" and held_back:
        refuse_leak(held_back, plan.kind.prompts_of(read_whole_table(folder, "tasks")), folder)
    return drawn


def write_splits(plan: Plan, folder: RunFolder) -> None:
    splits = {name: split_for(plan, folder, name) for name in ("examples", "validation", "holdout")}
    for name, tasks in splits.items():
        write_table(folder.split(name), "split", tasks, plan.split_key(name))


def refuse_leak(
    held_back: set[tuple[str, str | None]], trained_on: set[tuple[str, str | None]], folder: RunFolder
) -> None:
    """One code never puts a question in two splits, but a run's splits and its rounds may come from two."""
    if leaked := held_back & trained_on:
        raise InputError(
            f"{folder.path}: the question {min(question for question, _ in leaked)!r:.80} would be both trained on and "
            "held back, since the code that draws tasks has changed. Go back to that code, or start in another folder."
        )
