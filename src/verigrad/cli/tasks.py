"""`verigrad tasks`."""

import json
from typing import cast

from verigrad.errors import InputError, suggest
from verigrad.problems import FAMILIES
from verigrad.problems.family import LEVELS
from verigrad.problems.source import Split, TaskSource


def print_tasks(name: str, count: int, difficulty: int | None, split: str, seed: int) -> None:
    if name not in FAMILIES:
        raise InputError(f"There is no task family '{name}'. {suggest(name, FAMILIES)}")
    source = TaskSource([FAMILIES[name]], LEVELS if difficulty is None else [difficulty])
    for task in source.take(cast(Split, split), seed, count):
        print(json.dumps(task))
