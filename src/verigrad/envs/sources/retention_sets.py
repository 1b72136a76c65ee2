"""A pipeline's retention sets, which are scored and never trained on: their tasks, and how they are asked."""

from typing import NamedTuple

import pyarrow as pa

from verigrad.config.reward import VerifierEntry
from verigrad.config.text_settings import TextSettings
from verigrad.envs.sources.mix import WithoutRowsOf, files_of, task_source
from verigrad.envs.sources.task_file import TaskFile
from verigrad.problems import FAMILIES
from verigrad.problems.task_source import EXAMPLES_SEED, Source, TaskSource
from verigrad.store.tables import make_table
from verigrad.types import Task

# A small file gives up at most one row in this many as solved examples.
_ROWS_AN_EXAMPLE = 4
# Each task shows its own few of a pool this many times as large. One fixed choice can hide a loss that others show.
_POOL = 4


class RetentionSets(NamedTuple):
    # A pipeline whose sources are the sets.
    config: TextSettings
    examples: list[Task]
    tasks: pa.Table


def retention_sets(config: TextSettings) -> RetentionSets:
    asking = _as_asked(config)
    own_files = list(files_of(config).values())
    examples: list[Task] = []
    tasks: list[Task] = []
    for source in task_source(asking).sources:
        is_file = isinstance(source, TaskFile)
        shown, scored = _draw(source if is_file else WithoutRowsOf(own_files, source), asking)
        examples += shown
        # Two sets may have a question in common.
        tasks += [task | {"id": f"{source.name}/{task['id']}"} for task in scored]
    return RetentionSets(asking, examples, make_table("split", tasks))


def _draw(source: Source, config: TextSettings) -> tuple[list[Task], list[Task]]:
    """One set's pool of solved examples, and its tasks. All of a file's rows serve."""
    alone = TaskSource([source], config.tasks.levels)
    wanted = _POOL * config.prompt.examples
    size = config.retention.size
    if not isinstance(source, TaskFile):
        shown = alone.take("train", EXAMPLES_SEED, wanted)
        return shown, alone.take("validation", config.evaluation_seed, size)
    rows = source.sizes()["train"]
    drawn = alone.take("train", EXAMPLES_SEED, min(wanted, rows // _ROWS_AN_EXAMPLE))
    shown = [task for task in drawn if task["answer"]]
    left_out = [task["id"] for task in shown]
    return shown, alone.take("train", config.evaluation_seed, min(size, rows - len(shown)), exclude=left_out)


def _as_asked(config: TextSettings) -> TextSettings:
    """The pipeline's own prompt, limits and reward, but for what `retention` states. A family judges its own tasks."""
    retention = config.retention
    own_verifier = {"verifiers": [VerifierEntry(name="auto")]}
    entries = [
        entry.model_copy(update=own_verifier) if entry.name in FAMILIES and not entry.verifiers else entry
        for entry in retention.sources
    ]
    limits = retention.model_dump(include={"max_new_tokens", "stop"}, exclude_none=True)
    changes = {
        "tasks": config.tasks.model_copy(update={"families": None, "sources": entries}),
        "prompt": config.retention_prompt,
        "sampler": config.sampler.model_copy(update={**limits, "min_new_tokens": 0}),
        "phases": {},
    }
    return config.model_copy(update=changes)
