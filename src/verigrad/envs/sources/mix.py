"""Combine a pipeline's families, generators and task files into one source of tasks, and into its retention sets."""

import functools
import inspect
import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from verigrad.config.text_settings import SourceEntry, TextSettings, VerifierEntry
from verigrad.envs.episodes.environment_rows import EnvironmentRows
from verigrad.envs.episodes.environment_tasks import EnvironmentSource, Resetter, WithEnvironment
from verigrad.envs.episodes.host import About
from verigrad.envs.sources.columns import mapping_of
from verigrad.envs.sources.covering import fit_to_show
from verigrad.envs.sources.gym_source import GymSource
from verigrad.envs.sources.locate import DataFile, Snapshot, locate_in, pin_files, read_keys
from verigrad.envs.sources.row_reader import RowReader, content_key, for_table, whole_prompt
from verigrad.envs.sources.task_file import LEFT_OUT, TaskFile, leave_out_repeats
from verigrad.envs.sources.task_rows import NoRowsError, TaskRows
from verigrad.envs.sources.unused_columns import columns_for_rewards, left_out_note, refuse_lost_columns
from verigrad.problems import FAMILIES
from verigrad.problems.family import GeneratedSource
from verigrad.problems.inference import step_by_step
from verigrad.problems.task_source import EXAMPLES_SEED, Slot, Source, TaskSource
from verigrad.problems.verifiers import NEED_AN_ANSWER
from verigrad.problems.verifiers.cells import RowError, plain_name
from verigrad.store.tables import make_table
from verigrad.types import Split, Task
from verigrad.util.errors import InputError, first_few
from verigrad.util.user_code import describe_failure, load_function

logger = logging.getLogger(__name__)

_SURVEYED = 40
# A small file gives up at most one row in this many as solved examples.
_ROWS_AN_EXAMPLE = 4
# Each task shows its own few of a pool this many times as large. One fixed choice can hide a loss that others show.
_POOL = 4


def task_source(config: TextSettings) -> TaskSource:
    entries = config.tasks.entries
    files = files_of(config)
    all_files = list((files | retention_files(config)).values())
    sources: list[Source] = []
    for entry in entries:
        source: Source
        if entry.label in files:
            source = files[entry.label]
            _refuse_unfit(files[entry.label], entry, config)
        elif entry.is_environment or entry.name == config.episodes.environment:
            may_be_silent = bool(config.prompt.system) or config.prompt.question != "{question}"
            source = EnvironmentSource(entry.name, Resetter.of(config), may_be_silent)
        else:
            source = generated_source(entry, steps=config.tasks.steps, shown=config.prompt.columns)
        if all_files and entry.is_generated:
            source = WithoutRowsOf(all_files, source)
        sources.append(with_environment(source, config))
    return TaskSource(sources, config.tasks.levels, [entry.weight for entry in entries])


def with_environment(source: Source, config: TextSettings) -> Source:
    """The source, with any text that `episodes.environment` returns from `reset` added to each of its tasks."""
    return (
        source if config.episodes.environment in (None, source.name) else WithEnvironment(source, Resetter.of(config))
    )


def task_at(file: TaskFile, index: int, config: TextSettings) -> Task:
    """One row's task, as `task_source` would give it to be scored."""
    task, source = for_table(file.task(index)), with_environment(file, config)
    return (source.opened(task) if isinstance(source, WithEnvironment) else task) | {"source": file.name}


def _about_environment(config: TextSettings) -> About | None:
    return Resetter.of(config).host.about if config.episodes.environment else None


def needing_answers(config: TextSettings, entry: SourceEntry) -> tuple[str, ...]:
    """The verifiers of a source that compare a reply with the task's answer."""
    names = [each.name for each in entry.verifiers or config.reward.verifiers if each.name in NEED_AN_ANSWER]
    about = _about_environment(config) if "auto" in names and entry not in config.retention.sources else None
    # `auto` stands for an environment's reward, if it gives one.
    return tuple(name for name in names if not (name == "auto" and about and about.gives_reward))


class WithoutRowsOf:
    """A generated source less the questions that files have too, which could be in another split there."""

    def __init__(self, files: Sequence[TaskFile], source: Source) -> None:
        self.name = source.name
        self._source = source
        self._taken = {key for file in files for key in file.question_keys.tolist()}

    def tasks(self, split: Split, seed: int, slots: Iterator[Slot], exclude: Collection[str]) -> Iterator[Task]:
        tasks = self._source.tasks(split, seed, slots, exclude)
        return (task for task in tasks if int.from_bytes(content_key(task["question"])) not in self._taken)


def files_of(config: TextSettings) -> dict[str, TaskFile]:
    """A pipeline's task files, by label."""
    retained = retention_files(config)
    # The retention sets are scored as the sources of a pipeline of their own.
    if any(entry.label in retained for entry in config.tasks.entries):
        return retained
    entries = config.tasks.entries
    about = None if all(entry.is_generated for entry in entries) else _about_environment(config)
    for_reset = None if about is None else tuple(about.reset_reads)
    needy = {entry.label: needing_answers(config, entry) for entry in entries if not entry.is_generated}
    return task_files(entries, needy, config.prompt.columns, config.tasks.snapshot, tuple(retained.values()), for_reset)


def retention_files(config: TextSettings) -> dict[str, TaskFile]:
    """The files of a pipeline's retention sets, by label. Each is read alone and is not split."""
    snapshot = config.tasks.snapshot
    return {
        entry.label: _read_unsplit(
            entry.model_dump_json(exclude={"verifiers"}),
            needing_answers(config, entry),
            config.retention_prompt.columns,
            snapshot,
            pin_files(_data_files(entry, snapshot)),
        )
        for entry in config.retention.sources
        if not entry.is_generated
    }


def task_files(
    entries: Sequence[SourceEntry],
    needy: Mapping[str, tuple[str, ...]],
    shown: tuple[str, ...] = (),
    snapshot: str | None = None,
    retained: tuple[TaskFile, ...] = (),
    for_reset: tuple[str, ...] | None = None,
) -> dict[str, TaskFile]:
    """Read the files among the sources, and report their faults, once for as long as they stay the same.

    They are given by label, as are the verifiers in `needy`, which need each row to have an answer.
    `shown` are the columns that the prompt names, and `retained` the retention sets' files.
    With `episodes.environment`, `for_reset` are the columns that its `reset` reads.
    """
    files = [entry for entry in entries if not entry.is_generated]
    if not files:
        return {}
    dumped = tuple((entry.model_dump_json(), needy[entry.label]) for entry in files)
    inputs = [_data_files(entry, snapshot) for entry in files]
    if snapshot:
        inputs.append([DataFile(Snapshot(snapshot).trained)])
    return _read(dumped, shown, len(entries) > 1, snapshot, retained, for_reset, tuple(map(pin_files, inputs)))


@functools.lru_cache(maxsize=4)
def _read(
    entries: tuple[tuple[str, tuple[str, ...]], ...],
    shown: tuple[str, ...],
    is_mixed: bool,
    snapshot: str | None,
    retained: tuple[TaskFile, ...],
    for_reset: tuple[str, ...] | None,
    pins: tuple[str, ...],
) -> dict[str, TaskFile]:
    files = []
    for dumped, needy in entries:
        entry = SourceEntry.model_validate_json(dumped)
        # In a mix, ids must not clash, and the report should show each source apart.
        prefix, category = (f"{entry.label}#", Path(entry.label).name) if is_mixed else ("", "general")
        rows = _rows_of(entry, needy, category, shown, snapshot, needs_question=for_reset is None)
        shares = (entry.holdout_share, entry.validation_share)
        if for_reset is None:
            files.append(TaskFile(entry.label, rows, prefix, shares))
        else:
            files.append(EnvironmentRows(entry.label, rows, prefix, shares, for_reset))
    leave_out_repeats(files)
    for file in files:
        for other in retained:
            file.leave_out(_are_in(file, other), f"the question is also in the retention set {other.name}.")
        if snapshot:
            # A row can change sides as a file is edited, or its shares are.
            is_trained = np.isin(file.keys, read_keys(Snapshot(snapshot).trained))
            file.leave_out(is_trained & (file.splits > 0), "the row would be scored, but the line has trained on it.")
        _report(file)
    return {file.name: file for file in files}


@functools.lru_cache(maxsize=256)
def _read_unsplit(
    dumped: str, needy: tuple[str, ...], shown: tuple[str, ...], snapshot: str | None, pin: str
) -> TaskFile:
    entry = SourceEntry.model_validate_json(dumped)
    file = TaskFile(entry.label, _rows_of(entry, needy, Path(entry.label).name, shown, snapshot), shares=None)
    leave_out_repeats([file])
    _report(file)
    return file


def _rows_of(
    entry: SourceEntry,
    needy: Sequence[str],
    category: str,
    shown: tuple[str, ...],
    snapshot: str | None,
    *,
    needs_question: bool = True,
) -> TaskRows:
    reader = RowReader(entry.columns, category, needs_question=needs_question, shown=shown)
    return TaskRows(entry.name, _data_files(entry, snapshot), reader, entry.encoding, needy)


def _are_in(file: TaskFile, other: TaskFile) -> np.ndarray:
    """Which rows ask a question of `other`, whatever comes before it. One that ends many of its chats tells nothing."""
    in_use = other.splits != LEFT_OUT
    questions, counts = np.unique(other.question_keys[in_use], return_counts=True)
    return np.isin(file.keys, other.keys[in_use]) | np.isin(file.question_keys, questions[counts == 1])


def _report(file: TaskFile) -> None:
    for note in file.notes:
        logger.warning("%s", note)
    # An environment gets every column, and may show any.
    if file.rows.left_out and not isinstance(file, EnvironmentRows):
        logger.warning("%s: %s", file.name, left_out_note(file.rows))


def _data_files(entry: SourceEntry, snapshot: str | None) -> list[DataFile]:
    own, *held_out = (locate_in(snapshot, *location) for location in entry.locations)
    return [*own, *(file._replace(split="holdout") for files in held_out for file in files)]


def _refuse_unfit(file: TaskFile, entry: SourceEntry, config: TextSettings) -> None:
    about = _about_environment(config)
    if file.rows.lacks_answers:
        others = file.rows.left_out
        mapping = f"If they are in another column ({first_few(others)}), write {mapping_of('answer', 'NAME')}."
        raise InputError(
            f"{file.name}: no row has an answer, which the {needing_answers(config, entry)[0]} verifier needs. "
            f"{mapping if others else 'Add them in a column named `answer`.'} "
            "To judge replies without answers, write a reward function (docs/rewards.md), and name it with "
            "`reward: {verifiers: FILE.py:function}` in the pipeline, or give `init` `--verifier FILE.py:function`."
        )
    for name in config.prompt.columns:
        if plain_name(name) in map(plain_name, file.rows.answer_columns):
            raise InputError(f"prompt.question: {{{name}}} would show the model the answers of {file.name}.")
    for_reset = {plain_name(name) for name in about.reset_reads} if about else set()
    try:
        refuse_lost_columns(file.rows, columns_for_rewards(entry.verifiers or config.reward.verifiers) | for_reset)
    except InputError as error:
        if not about:
            raise
        # The usual advice would show the model what the environment hides, or drop the rows.
        advice = f"If it is for {config.episodes.environment}, do neither, and make it a parameter of `reset`."
        raise InputError(f"{error} {advice}") from error
    if about and len(file.rows) > 1 and len(np.unique(file.keys)) == 1:
        raise InputError(
            f"{file.name}: all of its rows are one task. If {config.episodes.environment} draws the tasks, name no "
            "source, and write the rows' text in prompt.question, with {question} for what `reset` returns."
        )
    if not file.sizes()["train"]:
        raise NoRowsError(f"{file.name}: none of its {len(file.rows):,} rows is in the training split. Add rows.")


def generated_source(entry: SourceEntry, *, steps: bool, shown: Sequence[str] = ()) -> Source:
    """A built-in family, a generator of reasoning-gym's, a user's function, or a text environment."""
    if entry.is_environment:
        return EnvironmentSource(entry.name, Resetter.for_source(entry))
    if entry.is_reasoning_gym:
        return GymSource(entry)
    if entry.name not in FAMILIES:
        return Generator(entry.name, entry.columns, shown)
    # Partial credit changes rewards, and no task.
    return step_by_step(FAMILIES[entry.name], partial_credit=1) if steps else FAMILIES[entry.name]


class Generator(GeneratedSource):
    """Draws tasks from a user's function of `rng` and perhaps `level`, which returns a row or a question and answer."""

    def __init__(self, name: str, mapping: Mapping[str, str], shown: Sequence[str] = ()) -> None:
        self.name = name
        self._function = load_function(name)
        self._reader = RowReader(mapping, name.rpartition(":")[2], shown=shown)
        self._has_levels = "level" in inspect.signature(self._function).parameters
        # Several rows show how the answers count the options, if there are any.
        self._reader.survey(self._row(Random(seed), 1) for seed in range(_SURVEYED))
        if len({str(self.make(Random(0), 1)) for _ in range(10)}) > 1:
            raise InputError(f"{name}: gives different tasks for one seed. Take every random choice from `rng`.")

    def _row(self, rng: Random, level: int) -> Mapping[str, Any]:
        try:
            made = self._function(rng, level=level) if self._has_levels else self._function(rng)
        except (Exception, SystemExit) as error:
            raise InputError(describe_failure(self.name, error)) from error
        if isinstance(made, tuple | list) and len(made) == 2:
            made = {"question": made[0], "answer": made[1]}
        if not (isinstance(made, Mapping) and all(isinstance(column, str) for column in made)):
            cause = f"it should return a dictionary, or a question and its answer, not {made!r:.60}."
            raise InputError(f"{self.name}: {cause}")
        return made

    def make(self, rng: Random, level: int) -> tuple[str, Task]:
        try:
            task = self._reader.read(self._row(rng, level))
            key = content_key(whole_prompt(task["question"], task["messages"])).hex()
        except RowError as error:
            raise InputError(f"{self.name}: {error}") from error
        return key, for_table(task | {"id": key, "difficulty": level if self._has_levels else task["difficulty"]})


class RetentionSets(NamedTuple):
    """Tasks that are scored and never trained on."""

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
    shown = fit_to_show(task for task in drawn if task["answer"])
    left_out = [task["id"] for task in shown]
    return shown, alone.take("train", config.evaluation_seed, min(size, rows - len(shown)), exclude=left_out)


def _as_asked(config: TextSettings) -> TextSettings:
    """The pipeline's own prompt, limits and reward, but for what `retention` states. A family judges its own tasks.

    There are no tools, since a set measures what the model can still do by itself.
    """
    retention = config.retention
    own_verifier = {"verifiers": [VerifierEntry(name="auto")]}
    entries = [
        entry.model_copy(update=own_verifier)
        if (entry.name in FAMILIES or entry.is_reasoning_gym) and not entry.verifiers
        else entry
        for entry in retention.sources
    ]
    limits = retention.model_dump(include={"max_new_tokens", "stop"}, exclude_none=True)
    changes = {
        "tasks": config.tasks.model_copy(update={"families": None, "sources": entries}),
        "prompt": config.retention_prompt,
        "episodes": config.episodes.model_copy(update={"tools": [], "environment": None, "examples": None}),
        "sampler": config.sampler.model_copy(update={**limits, "min_new_tokens": 0}),
        "phases": {},
    }
    return config.model_copy(update=changes)
