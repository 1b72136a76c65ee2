"""Stage 1: draw a round's tasks."""

import itertools
import logging
from collections.abc import Iterator

import pyarrow as pa

from verigrad.store.tables import make_table
from verigrad.text.given_tasks import given_stream, uses_references
from verigrad.text.prompter import Prompter, PromptTooLongError
from verigrad.types import Task
from verigrad.util.errors import InputError
from verigrad.util.hashing import derive_seed

logger = logging.getLogger(__name__)

_MOST_SKIPPED = 100


def generate_tasks(runtime: Prompter, round_number: int, draw: int) -> pa.Table:
    """`draw` counts from zero within the round, and rises when the filter asks for a refill."""
    count = runtime.config.training.prompts_per_round
    if runtime.config.algorithm.is_given_answers and not uses_references(runtime):
        stream = given_stream(runtime, (round_number - runtime.phase.rounds_before - 1) * count)
    else:
        stream = runtime.source.stream(
            "train",
            derive_seed(runtime.config.training_seed, draw),
            # The position sets the source and level, so small rounds take turns at them.
            start=(round_number - 1 + draw) * count,
            exclude=[example["id"] for example in runtime.examples],
            level=runtime.ladder.level if runtime.ladder else None,
        )
    if uses_references(runtime):
        stream = _with_references(runtime, stream)
    tasks = itertools.islice(_fitting(runtime, stream), count)
    rows = ({"round": round_number, "group": group, **task} for group, task in enumerate(tasks, start=draw * count))
    return make_table("tasks", rows)


def _with_references(runtime: Prompter, tasks: Iterator[Task]) -> Iterator[Task]:
    for task in tasks:
        if not task["answer"]:
            raise InputError(f"{task['source']}, task {task['id']}: has no answer, which supervised training needs.")
        yield task | {"given": [runtime.config.prompt.answered(task)]}


def _fitting(runtime: Prompter, tasks: Iterator[Task]) -> Iterator[Task]:
    """One long row in a large file should not end a run that is hours in."""
    skipped = 0
    for task in tasks:
        try:
            runtime.prompt_ids(task)
        except PromptTooLongError:
            if (skipped := skipped + 1) > _MOST_SKIPPED:
                raise
            logger.warning("%s, task %s: is too long for the model, and is skipped.", task["source"], task["id"])
        else:
            yield task
