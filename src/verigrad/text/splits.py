"""Draw a text run's solved examples, validation tasks and hold-out, and say which tasks a split may not have."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from verigrad.config.text_settings import TextSettings
from verigrad.envs.sources.covering import covering_examples, fit_to_show, survey
from verigrad.envs.sources.examples import questions_in, read_examples
from verigrad.envs.sources.locate import Snapshot
from verigrad.envs.sources.mix import files_of, needing_answers, retention_files, task_source
from verigrad.envs.sources.row_reader import content_key
from verigrad.envs.sources.task_file import LEFT_OUT
from verigrad.envs.sources.task_rows import NoRowsError
from verigrad.problems.task_source import EXAMPLES_SEED, TaskSource
from verigrad.store.parquet import read_table
from verigrad.store.tables import make_table
from verigrad.text.settings import TextPipeline
from verigrad.types import Split, Task
from verigrad.util.errors import InputError
from verigrad.util.user_code import names_class

# After this many in a row, a source has no other question.
_MOST_SHOWN = 10_000


def draw_split(config: TextPipeline, name: str) -> pa.Table:
    _refuse_unscored_rows(config)
    if name == "examples":
        return make_table("split", _examples(config))
    split: Split = "validation" if name == "validation" else "holdout"
    size = config.evaluation.validation_size if split == "validation" else config.evaluation.size
    tasks = take_held_back(config, split, config.evaluation_seed, size)
    if not tasks:
        names = ", ".join(entry.label for entry in config.tasks.entries)
        if task_source(config).take(split, config.evaluation_seed, 1):
            raise NoRowsError(
                f"{names}: every row of the {name} split ends in a call or is in episodes.examples, so none can be "
                "scored. Add rows that end in an answer, or give a reward function that judges calls."
            )
        raise NoRowsError(f"{names}: no row is in the {name} split. Add rows, or raise the source's {name}_share.")
    return make_table("split", tasks)


def _examples(config: TextPipeline) -> list[Task]:
    source = task_source(config)
    if config.tasks.snapshot and (kept := Snapshot(config.tasks.snapshot).examples).exists():
        return list(read_table(kept, "split").to_pylist())
    if config.episodes.examples:
        return read_examples(config)
    files, count, drawn = files_of(config), config.prompt.examples, list[Task]()
    for each in source.sources if count else ():
        # A survey would reset the environment for every row.
        if each.name in files and not config.episodes.environment:
            drawn += covering_examples(survey(each, files[each.name].sizes()["train"]), count)
        else:
            drawn += fit_to_show(TaskSource([each], source.levels).take("train", EXAMPLES_SEED, count))
    # A small source repeats itself.
    return list({task["id"]: task for task in drawn}.values())


def take_held_back(config: TextPipeline, split: Split, seed: int, size: int) -> list[Task]:
    return list(itertools.islice(scorable(config, task_source(config).stream(split, seed)), size))


def scorable(config: TextPipeline, tasks: Iterable[Task]) -> Iterator[Task]:
    """Leave out the tasks that `episodes.examples` solves, and those that end in a call where an answer is needed."""
    needy = {entry.label for entry in config.tasks.entries if needing_answers(config, entry)}
    for task in without_examples(config, read_examples(config), tasks):
        if task["answer"] or not (task.get("transcript") and task["source"] in needy):
            yield task


def without_examples(config: TextSettings, examples: Iterable[Task], tasks: Iterable[Task]) -> Iterator[Task]:
    """Leave out the tasks whose solution `episodes.examples` shows."""
    shown = questions_in([example for example in examples if example["source"] == config.episodes.examples])
    if shown and config.episodes.environment:
        shown -= _shared_questions(config)
    in_a_row = 0
    for task in tasks:
        is_shown = bool(shown) and (key := content_key(task["question"])) in shown and _is_known_by(key, task)
        in_a_row = in_a_row + 1 if is_shown else 0
        if not is_shown:
            yield task
        elif in_a_row > _MOST_SHOWN:
            raise NoRowsError(f"{task['source']}: has no question but those of {config.episodes.examples}.")


def _is_known_by(key: bytes, task: Task) -> bool:
    """An environment's tasks may all open with the same words. Where those tell them apart, their key is the id."""
    return not names_class(task["source"]) or task["id"] == key.hex()


def _shared_questions(config: TextSettings) -> set[bytes]:
    """The keys of the questions that several rows ask, which differ in what they give to `episodes.environment`."""
    shared = set()
    for file in files_of(config).values():
        keys, counts = np.unique(file.question_keys[file.splits != LEFT_OUT], return_counts=True)
        shared |= {key.to_bytes(8) for key in keys[counts > 1].tolist()}
    return shared


def _refuse_unscored_rows(config: TextPipeline) -> None:
    """A row that ends in a call can be taught, but what a model says to it cannot be compared with an answer."""
    files = files_of(config) | retention_files(config)
    sampled = [
        entry for phase in config.by_phase.values() if not phase.algorithm.given for entry in phase.tasks.entries
    ]
    for entry in (*sampled, *config.retention.sources):
        place = files[entry.label].rows.ending_in_a_call() if entry.label in files else None
        if place and (needy := needing_answers(config, entry)):
            raise InputError(
                f"{place}: the row ends in a call, so it has no answer, which the {needy[0]} verifier needs. "
                "Add the final reply, or a column of answers. Only supervised training can do without."
            )
