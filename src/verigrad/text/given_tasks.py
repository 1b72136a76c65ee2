"""The tasks of a phase that is given its answers."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from random import Random

from verigrad.config.algorithms import Dpo, Sft
from verigrad.envs.sources.given import accepted_rollouts, read_pairs
from verigrad.envs.sources.mix import files_of, task_source
from verigrad.envs.sources.retention_sets import retention_sets
from verigrad.envs.sources.row_reader import content_key
from verigrad.store.parquet import read_table
from verigrad.store.run_folder import RunFolder
from verigrad.text.prompter import Prompter
from verigrad.types import Split, Task
from verigrad.util.errors import InputError
from verigrad.util.hashing import derive_seed

logger = logging.getLogger(__name__)


def uses_references(runtime: Prompter) -> bool:
    return isinstance(rule := runtime.config.algorithm, Sft) and rule.data == "references"


def stops_early(answer: str, stop: Sequence[str]) -> bool:
    """Whether sampling would end this answer before its end."""
    return any(text in answer.strip()[:-1] for text in stop)


def given_stream(runtime: Prompter, start: int) -> Iterator[Task]:
    """From position `start`, again and again, in a new order each time."""
    if runtime.given is None:
        runtime.given = _without_held_back(runtime, *_read(runtime))
    first, skipped = divmod(start, len(runtime.given))
    for epoch in itertools.count(first):
        rng = Random(derive_seed(runtime.config.training_seed, "given", epoch))
        yield from rng.sample(runtime.given, len(runtime.given))[skipped:]
        skipped = 0


def _read(runtime: Prompter) -> tuple[str, Sequence[Task]]:
    config, rule = runtime.config, runtime.config.algorithm
    labels = [entry.label for entry in config.tasks.entries]
    if isinstance(rule, Dpo) and rule.pairs:
        # The source decides which solved examples go before a prompt.
        usual = labels[0] if len(labels) == 1 else rule.pairs
        pairs = read_pairs(rule.pairs)
        return rule.pairs, [
            task | {"source": task["category"] if task["category"] in labels else usual} for task in pairs
        ]
    assert isinstance(rule, Sft)
    if rule.run:
        folder = RunFolder.existing(Path(rule.run))
        tasks = accepted_rollouts(folder, folder.finished_rounds())
    else:
        assert runtime.folder
        folder = runtime.folder
        tasks = accepted_rollouts(folder, runtime.phase.rounds_before)
    return str(folder.path), [task | {"given": task["given"][: rule.group_size]} for task in tasks]


def _without_held_back(runtime: Prompter, name: str, tasks: Sequence[Task]) -> list[Task]:
    """Another file or run knows nothing of this run's splits."""
    config = runtime.pipeline
    sizes: dict[Split, int] = {"validation": config.evaluation.validation_size, "holdout": config.evaluation.size}
    keys = {content_key(task["question"]) for split, size in sizes.items() for task in _held(runtime, split, size)}
    # A promotion test draws on the rest of a file's held-back rows.
    for file in files_of(config).values():
        keys |= {key.to_bytes(8) for key in file.question_keys[file.splits > 0].tolist()}
    if config.retention.sources:
        keys |= set(map(content_key, retention_sets(config).tasks["question"].to_pylist()))
    kept = [task for task in tasks if content_key(task["question"]) not in keys]
    if len(kept) < len(tasks):
        logger.warning(
            "%s: %d of its questions are this run's validation, hold-out or retention tasks, and are left out.",
            name,
            len(tasks) - len(kept),
        )
    if not kept:
        learner = f"the phase {runtime.phase.name}" if runtime.phase.name else "this run"
        raise InputError(f"{name}: has no accepted answer or pair on the tasks that {learner} may train on.")
    return kept


def _held(runtime: Prompter, split: Split, size: int) -> Sequence[Task]:
    """The run's own, if it has a folder: after an upgrade, they may not be those that would be drawn now."""
    if runtime.folder and (stored := runtime.folder.split(split)).exists():
        return list(read_table(stored, "split").to_pylist())
    return task_source(runtime.pipeline).take(split, runtime.pipeline.evaluation_seed, size)
