"""Where an adapter came from. It names no time or machine, so equal runs give equal files."""

from typing import Any

from verigrad.loop.plan import Plan
from verigrad.store.parquet import read_table
from verigrad.store.run_folder import RunFolder
from verigrad.text.settings import TextPipeline
from verigrad.util.hashing import digest


def lineage_of(plan: Plan, folder: RunFolder, rounds: int) -> dict[str, Any]:
    """Of the policy as it was after `rounds`."""
    config, files = plan.config, plan.concern("train")["inputs"]
    if isinstance(config, TextPipeline):
        parent, data = plan.parent and {"adapter": config.lora.start, "weights": plan.parent}, _tasks(folder, rounds)
    else:
        parent, data = None, {"steps": rounds * config.samples_a_draw}
    return {
        "pipeline": plan.name,
        "round": rounds,
        "parent": parent,
        "data": {**data, "files": files},
        "config": plan.settings("train"),
        "code": plan.code,
    }


def _tasks(folder: RunFolder, rounds: int) -> dict[str, Any]:
    count, tasks_hash = 0, ""
    for number in range(1, rounds + 1):
        tasks = read_table(folder.round_table("tasks", number), "tasks").to_pylist()
        count, tasks_hash = count + len(tasks), digest(tasks_hash, tasks)
    splits = {name: digest(read_table(folder.split(name), "split").to_pylist()) for name in ("examples", "validation")}
    return {"tasks_drawn": count, "tasks": tasks_hash or None, **splits}
