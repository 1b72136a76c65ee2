"""`verigrad tasks` and `verigrad prompt`, which show what a run would be given."""

import itertools
import json
import logging
import sys
from collections.abc import Iterator
from typing import Any

from verigrad.config.text_settings import SourceEntry
from verigrad.envs.sources.coverage import coverage_findings
from verigrad.envs.sources.mix import generated_source, task_files
from verigrad.envs.sources.task_file import LEFT_OUT
from verigrad.envs.sources.unused_columns import refuse_lost_columns
from verigrad.experiments.continual.line import History
from verigrad.experiments.continual.snapshotting import examples_of_line
from verigrad.experiments.plans import require_text
from verigrad.experiments.workspace import Workspace
from verigrad.problems.family import LEVELS
from verigrad.problems.task_source import TaskSource
from verigrad.problems.verifiers.cells import plain_name
from verigrad.text.inputs import pin_policy
from verigrad.text.splits import draw_split
from verigrad.types import SPLITS, Split, Task
from verigrad.util.errors import InputError
from verigrad.util.terminal import printable_lines

logger = logging.getLogger(__name__)

_GENERATED = 10
_FIELDS = ("id", "question", "answer", "category", "difficulty")


def print_tasks(
    entry: SourceEntry, count: int | None, difficulty: int | None, split: Split | None, seed: int, *, steps: bool
) -> None:
    if entry.is_generated:
        tasks = _generated(entry, difficulty, split or "train", seed, steps=steps)
        count = _GENERATED if count is None else count
    else:
        tasks = (t for t in _of_file(entry) if difficulty in (None, t["difficulty"]) and split in (None, t["split"]))
    for task in itertools.islice(tasks, count):
        print(json.dumps(task, default=str))


def _generated(entry: SourceEntry, difficulty: int | None, split: Split, seed: int, *, steps: bool) -> Iterator[Task]:
    if difficulty not in (None, *LEVELS):
        raise InputError(f"--difficulty {difficulty}: the levels are 1 to {max(LEVELS)}.")
    source = generated_source(entry, steps=steps)
    for task in TaskSource([source], LEVELS if difficulty is None else [difficulty]).stream(split, seed):
        yield _shown(task | {name: json.loads(task.get(name) or "null") for name in ("row", "messages")}, set(_FIELDS))


def _of_file(entry: SourceEntry) -> Iterator[Task]:
    """Every row, in the file's order. One that is left out has no split."""
    file = task_files([entry])[entry.label]
    refuse_lost_columns(file.rows)
    for finding in coverage_findings([file]):
        logger.warning("%s %s", finding.headline, finding.evidence)
    logger.info("%s rows: %s.", f"{len(file.rows):,}", ", ".join(f"{n:,} {name}" for name, n in file.sizes().items()))
    for index, number in enumerate(file.splits.tolist()):
        task = file.task(index)
        used = file.rows.reader.layout(task["row"]).used
        yield _shown(task, used) | {"split": None if number == LEFT_OUT else SPLITS[number]}


def _shown(task: Task, used: set[str]) -> dict[str, Any]:
    own = {name: task[name] for name in _FIELDS}
    own |= {name: task[name] for name in ("reasoning_steps", "messages") if task.get(name)}
    others = {plain_name(column): value for column, value in (task["row"] or {}).items() if column not in used}
    return own | {name: value for name, value in others.items() if name not in own}


def print_prompts(name: str, count: int, overrides: list[str], *, continual: bool) -> None:
    """Print the prompts of the first rounds, decoded from the ids that training would send."""
    workspace = Workspace.enter()
    pipelines = workspace.pipelines
    config = require_text(pipelines.resolve(name, overrides), name)
    with pipelines.placing(name, overrides):
        config, _ = pin_policy(config)
    if continual or config.schedule.is_set:
        examples = examples_of_line(config, History(workspace.line_of(name)).earlier_runs())
    else:
        examples = draw_split(config, "examples").to_pylist()

    from verigrad.model.loading import load_tokenizer
    from verigrad.model.renderer import Renderer
    from verigrad.text.task_stream import TaskStream

    renderer, stream = Renderer(config, examples, *load_tokenizer(config.model)), TaskStream(config, examples)
    tasks = (task for number in itertools.count(1) for task in stream.draw(number, 0, renderer))
    for task in itertools.islice(tasks, count):
        ids = renderer.prompt_ids(task)
        text = renderer.tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)
        print(printable_lines(f"--- {task['source']}, task {task['id']}: {len(ids):,} tokens"), file=sys.stderr)
        # A terminal would act on a control character. A file gets the text as it is.
        print(printable_lines(text) if sys.stdout.isatty() else text, flush=True)
