"""The tasks that a run trains on: drawn from its sources, or read together with the answers to train on."""

import itertools
import json
import logging
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from random import Random

from verigrad.algorithms.algorithm import GivenAnswers
from verigrad.envs.sources.conversations import final_reply
from verigrad.envs.sources.given import accepted_rollouts, prompts_alike, read_pairs
from verigrad.envs.sources.locate import Snapshot, read_keys
from verigrad.envs.sources.mix import files_of, retention_sets, task_source, with_environment
from verigrad.envs.sources.row_reader import content_key
from verigrad.envs.sources.task_file import TaskFile, with_rehearsal
from verigrad.model.renderer import PromptTooLongError, Renderer
from verigrad.problems.task_source import Source, Steer, TaskSource
from verigrad.store.parquet import read_table
from verigrad.store.run_folder import RunFolder
from verigrad.text.curriculum import PassRates
from verigrad.text.long_prompts import place_of
from verigrad.text.settings import TextPipeline
from verigrad.text.splits import take_held_back, without_examples
from verigrad.types import PhaseStart, Row, Split, Task
from verigrad.util.errors import InputError
from verigrad.util.hashing import derive_seed
from verigrad.util.user_code import names_class

logger = logging.getLogger(__name__)

_MOST_SKIPPED = 100
_FOR_CURRICULUM = ("tasks", "verdicts")


class TaskStream:
    def __init__(self, pipeline: TextPipeline, examples: Sequence[Task], folder: RunFolder | None = None) -> None:
        """`folder` has the earlier rounds, for the curriculum and for a phase that trains on their rollouts."""
        self._pipeline, self._examples, self._folder = pipeline, examples, folder
        self.enter(PhaseStart(next(iter(pipeline.by_phase)), 0))

    def enter(self, phase: PhaseStart) -> None:
        self._phase, self._config = phase, self._pipeline.in_phase(phase.name)
        # By draw, how many rows were skipped before each round.
        self._shifts: dict[int, list[int]] = {}
        # The curriculum's pass rates, and the last round that they have taken in.
        self._pass_rates: tuple[PassRates, int] | None = None
        self._steer: Steer | None = None
        vars(self).pop("source", None)
        vars(self).pop("_answered", None)

    def draw(self, round_number: int, draw: int, renderer: Renderer) -> list[Row]:
        """One task for each group. `draw` counts from zero within the round, and rises with each refill."""
        given, count = self._config.algorithm.given, self._config.training.prompts_per_round
        turn = round_number - 1 - (self._phase.rounds_before if self._reads_answers else 0)
        if self._config.curriculum.enabled and not given:
            self._steer = self._pass_rates_before(round_number).steering(self._config.training.prompts_a_minibatch)
        tasks, too_long = self._fitting(turn, draw, renderer)
        for task in too_long:
            logger.warning("%s: is too long for the model, and is skipped.", place_of(task, files_of(self._pipeline)))
        if given and not self._reads_answers:
            tasks = list(map(self._with_reference, tasks))
        return [{"round": round_number, "group": group, **task} for group, task in enumerate(tasks, draw * count)]

    @property
    def _reads_answers(self) -> bool:
        given = self._config.algorithm.given
        return bool(given and given.source != "references")

    def _fitting(self, turn: int, draw: int, renderer: Renderer) -> tuple[list[Task], list[Task]]:
        """A round's tasks, and those that were too long. One long row should not end a run that is hours in.

        The next row takes a skipped row's place, so every later round starts one row further on. A resumed run
        counts those rows again. A generated task is made anew, and moves nothing: its length depends on the curriculum.
        """
        config = self._config
        generated = {entry.label for entry in config.tasks.entries if entry.is_generated and not self._reads_answers}
        has_rows = len(generated) < len(config.tasks.entries)
        shifts = self._shifts.setdefault(draw, [0])
        for each in range(min(len(shifts) - 1, turn) if has_rows else turn, turn + 1):
            shift = shifts[each] if has_rows else 0
            tasks, too_long = self._take(each, draw, shift, generated, renderer)
            if has_rows and each + 1 == len(shifts):
                shifts.append(shift + sum(task["source"] not in generated for task in too_long))
        return tasks, too_long

    def _take(
        self, turn: int, draw: int, shift: int, generated: Collection[str], renderer: Renderer
    ) -> tuple[list[Task], list[Task]]:
        count, seed = self._config.training.prompts_per_round, self._config.training_seed
        # The position sets the source and level, so small rounds take turns at them.
        start = (turn + (0 if self._reads_answers else draw)) * count + shift
        stream = self._answered_from(start) if self._reads_answers else self._drawn_from(start, derive_seed(seed, draw))
        tasks: list[Task] = []
        too_long: list[Task] = []
        position, task = start, next(stream)
        while True:
            try:
                renderer.prompt_ids(task)
            except PromptTooLongError:
                too_long.append(task)
                if len(too_long) > _MOST_SKIPPED:
                    raise
                if task["source"] in generated:
                    task = next(self._drawn_from(position, derive_seed(seed, draw, "anew", len(too_long))))
                    continue
            else:
                tasks.append(task)
                if len(tasks) == count:
                    return tasks, too_long
            position, task = position + 1, next(stream)

    def _drawn_from(self, start: int, seed: int) -> Iterator[Task]:
        exclude = [example["id"] for example in self._examples]
        tasks = self.source.stream("train", seed, start=start, exclude=exclude, steer=self._steer)
        return without_examples(self._pipeline, self._examples, tasks)

    def _pass_rates_before(self, round_number: int) -> PassRates:
        """From the phase's stored rounds. A round's verdicts are stored before the next one's tasks are drawn."""
        if not self._pass_rates or self._pass_rates[1] >= round_number:
            tasks, algorithm = self._config.tasks, self._config.algorithm
            weights = {entry.label: entry.weight for entry in tasks.entries if entry.is_generated}
            needs_contrast = algorithm.group_size > 1 and not algorithm.reads_feedback
            rates = PassRates(self._config.curriculum, weights, tasks.levels, needs_contrast=needs_contrast)
            self._pass_rates = rates, self._phase.rounds_before
        rates, last = self._pass_rates
        if self._folder:
            for number in range(last + 1, round_number):
                drawn, judged = (read_table(self._folder.round_table(name, number), name) for name in _FOR_CURRICULUM)
                rates.observe(drawn.to_pylist(), judged.to_pylist())
        self._pass_rates = rates, round_number - 1
        return rates

    @cached_property
    def source(self) -> TaskSource:
        """The phase's part of the pipeline's sources, whose splits are settled over all of them."""
        tasks = self._config.tasks
        by_name = {source.name: source for source in task_source(self._pipeline).sources}
        files = files_of(self._pipeline)
        sources = [
            self._rows_to_draw(files[each.label]) if each.label in files else by_name[each.label]
            for each in tasks.entries
        ]
        return TaskSource(sources, tasks.levels, [each.weight for each in tasks.entries])

    def _rows_to_draw(self, file: TaskFile) -> Source:
        tasks = self._config.tasks
        if self._config.algorithm.given and not self._reads_answers:
            file = file.with_answers_only()
        source: Source = file
        if tasks.snapshot:
            source = with_rehearsal(file, read_keys(Snapshot(tasks.snapshot).new), tasks.rehearsal, self._examples)
        return with_environment(source, self._pipeline)

    def _with_reference(self, task: Task) -> Task:
        if task.get("transcript"):
            transcript = json.loads(task["transcript"])
            return task | {
                "given": [final_reply(transcript)],
                "given_episodes": json.dumps([{"transcript": transcript}]),
            }
        if not task["answer"]:
            raise InputError(f"{task['source']}, task {task['id']}: has no answer, which supervised training needs.")
        return task | {"given": [self._config.prompt.answered(task)]}

    def _answered_from(self, start: int) -> Iterator[Task]:
        """From position `start`, again and again, in a new order each time."""
        first, skipped = divmod(start, len(self._answered))
        for epoch in itertools.count(first):
            rng = Random(derive_seed(self._config.training_seed, "given", epoch))
            yield from rng.sample(self._answered, len(self._answered))[skipped:]
            skipped = 0

    @cached_property
    def _answered(self) -> list[Task]:
        """The tasks that come with answers. Another file or run knows nothing of this run's splits."""
        assert self._config.algorithm.given
        name, tasks = self._read(self._config.algorithm.given)
        held_back = self._held_back_keys()
        kept = [task for task in tasks if _key_of(task) not in held_back]
        if len(kept) < len(tasks):
            logger.warning(
                "%s: %d of its questions are this run's validation, hold-out or retention tasks, and are left out.",
                name,
                len(tasks) - len(kept),
            )
        kept = list(without_examples(self._pipeline, self._examples, kept))
        if not kept:
            learner = f"the phase {self._phase.name}" if self._phase.name else "this run"
            raise InputError(f"{name}: has no accepted answer or pair on the tasks that {learner} may train on.")
        return kept

    def _read(self, given: GivenAnswers) -> tuple[str, list[Task]]:
        if given.source == "pairs" and given.path:
            # The source decides which solved examples go before a prompt.
            labels = [entry.label for entry in self._config.tasks.entries]
            usual = labels[0] if len(labels) == 1 else given.path
            pairs = read_pairs(given.path)
            return given.path, [
                task | {"source": task["category"] if task["category"] in labels else usual} for task in pairs
            ]
        folder = RunFolder.existing(Path(given.path)) if given.path else self._folder
        assert folder
        rounds = folder.finished_rounds() if given.path else self._phase.rounds_before
        with_ids = not given.path or prompts_alike(folder, self._config)
        return str(folder.path), accepted_rollouts(folder, rounds, self._config.algorithm.group_size, with_ids=with_ids)

    def _held_back_keys(self) -> set[bytes]:
        config = self._pipeline
        tasks = [
            *self._split("validation", config.evaluation.validation_size),
            *self._split("holdout", config.evaluation.size),
        ]
        keys = set(map(_key_of, tasks))
        keys |= {content_key(task["question"]) for task in tasks if not names_class(task["source"])}
        # A promotion test draws on the rest of a file's held-back rows.
        for file in files_of(config).values():
            keys |= {key.to_bytes(8) for key in file.question_keys[file.splits > 0].tolist()}
        if config.retention.sources:
            keys |= set(map(content_key, retention_sets(config).tasks["question"].to_pylist()))
        return keys

    def _split(self, split: Split, size: int) -> Sequence[Task]:
        """The run's own, if it has a folder: after an upgrade, they may not be those that would be drawn now."""
        if self._folder and self._folder.split(split).exists():
            return list(read_table(self._folder.split(split), "split").to_pylist())
        return take_held_back(self._pipeline, split, self._pipeline.evaluation_seed, size)


def _key_of(task: Task) -> bytes:
    """Tasks with an environment may all open with the same words, so their ids tell them apart."""
    return content_key(task["question"] if task.get("environment_seed") is None else f"id {task['id']}")
