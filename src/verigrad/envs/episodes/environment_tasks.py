"""Draw tasks from an environment, and add to another source's tasks what `episodes.environment` says at the start."""

import itertools
import json
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from random import Random
from typing import Any

from verigrad.config.text_settings import SourceEntry, TextSettings
from verigrad.envs.episodes.host import CallError, Host, Named, host_of
from verigrad.envs.episodes.opening import SEEDS, beside_columns, reset_arguments, seed_of, with_opening
from verigrad.envs.episodes.worlds import PAUSES
from verigrad.envs.sources.columns import how_to_map
from verigrad.envs.sources.row_reader import content_key, level_of
from verigrad.problems.family import GeneratedSource
from verigrad.problems.task_source import Slot, Source, split_of
from verigrad.problems.verifiers.cells import row_of
from verigrad.types import Split, Task
from verigrad.util.errors import InputError, RunError
from verigrad.util.hashing import derive_seed, digest

_SURVEYED = 32
# With fewer first observations than this among those surveyed, a split could well get none.
_ENOUGH_TO_SPLIT = 8
_PATIENT_PAUSE = 2.0
# What TRL gives `reset` where there is no data set.
_NO_ROW = {"prompt": [{"role": "user", "content": ""}]}


class Resetter:
    """Resets environments to see how their episodes open."""

    def __init__(self, host: Host, seconds: float, retry_seconds: float) -> None:
        self.host = host
        self._seconds = seconds
        self._retry_seconds = retry_seconds
        self._has_worked = False

    @classmethod
    def of(cls, config: TextSettings) -> "Resetter":
        return cls(host_of(Named.of(config)), config.episodes.timeout, config.reward.retry_seconds)

    @classmethod
    def for_source(cls, entry: SourceEntry) -> "Resetter":
        """For a text environment outside any pipeline."""
        return cls(host_of(Named(sources=(entry.name,))), 30, 0)

    def opening(
        self, seed: int, *, source: str | None = None, level: int | None = None, row: dict[str, Any] | None = None
    ) -> dict[str, Any]:
        """A seed that fails is tried again and never skipped, or an outage would change which tasks a run gets."""
        deadline = time.monotonic() + (self._retry_seconds if self._has_worked else 0)
        pauses = list(PAUSES)
        while True:
            try:
                opened = self.host.peek(self._seconds, seed=seed, source=source, level=level, row=row)
                break
            except CallError as error:
                if time.monotonic() >= deadline and (error.is_late or not pauses):
                    name = source or self.host.named.environment
                    message = f"{name} could not start with the seed {seed}, to draw a task: {error}"
                    raise (RunError if self._has_worked else InputError)(message) from error
                time.sleep(pauses.pop(0) if pauses else _PATIENT_PAUSE)
        self._has_worked = True
        return opened


@dataclass(frozen=True)
class EnvironmentSource(GeneratedSource):
    """A task is a seed, and its question is the first observation. It serves both kinds of environment."""

    name: str
    resetter: Resetter
    # Whether the prompt has anything to say where `reset` says nothing.
    may_be_silent: bool = False
    # The split that is being drawn.
    _split: Split | None = None
    # By level, which of "id", "content" and "seed" decides a task's split.
    _deciders: dict[int | None, str] = field(default_factory=dict)

    def tasks(self, split: Split, seed: int, slots: Iterator[Slot], exclude: Collection[str]) -> Iterator[Task]:
        return GeneratedSource.tasks(replace(self, _split=split), split, seed, slots, exclude)

    def how_to_get_more(self) -> str:
        if self.name == self.resetter.host.named.environment:
            return "have reset return more different texts, since its text is what tells tasks apart"
        return 'have reset give each task an info["id"] of its own, if tasks that open alike can differ'

    def make(self, rng: Random, level: int) -> tuple[str, Task]:
        given = level if self.name in self.resetter.host.about.with_levels else None
        decider = self._decider(given)
        seed = rng.randrange(SEEDS)
        # A reset is spared where the seed alone rules a task out.
        while decider == "seed" and self._split not in (None, split_of(digest(seed))):
            seed = rng.randrange(SEEDS)
        task, own_id = self._task(seed, given)
        short_name = self.name.rpartition(":")[2]
        if decider == "content":
            key = identity = content_key(task["question"]).hex()
        elif decider == "seed":
            key, identity = digest(seed), digest(short_name, given, seed)
        elif own_id is None:
            raise InputError(f"{self.name}: reset gives an `id` for some seeds, but none for the seed {seed}.")
        else:
            key, identity = digest(own_id), digest(short_name, own_id)
        return key, task | {"id": identity}

    def task_of_seed(self, seed: int, level: int | None) -> Task:
        """The task that a seed opens, whichever split it is in. It has no id."""
        return self._task(seed, level)[0]

    def _task(self, seed: int, level: int | None) -> tuple[Task, str | None]:
        """A task without its id, and the `id` that the environment gave it."""
        known: dict[str, Any]
        if self.name == self.resetter.host.named.environment:
            row = _NO_ROW if level is None else _NO_ROW | {"level": level}
            opened = self.resetter.opening(seed, row=row)
            question = opened["appended"]
            known = {"given": row, "appended": digest(question)}
        else:
            opened = self.resetter.opening(seed, source=self.name, level=level)
            question = opened["observation"]
            known = {"level": level, "observation": digest(question)}
        if not (question.strip() or self.may_be_silent):
            raise InputError(
                f"{self.name}: reset returns no text, so the model would be asked nothing. "
                "Return the task, or write it in prompt.question, or give tasks.sources."
            )
        info = opened["info"]
        task = {
            "question": question,
            "answer": "",
            "category": info.get("category") or self.name.rpartition(":")[2],
            "difficulty": (level_of(info["difficulty"]) if "difficulty" in info else None) or level or 1,
            "environment_seed": seed,
        }
        return with_opening(task, **known), info.get("id")

    def _decider(self, level: int | None) -> str:
        """Found from fixed seeds, so that no run or setting can move a task to another split."""
        if level not in self._deciders:
            surveyed = [self._task(seed, level) for seed in range(_SURVEYED)]
            if any(self._task(seed, level) != surveyed[seed] for seed in range(2)):
                raise InputError(
                    f"{self.name}: gives different tasks for one seed. A task must follow from the seed alone, "
                    "and not from the time, a server or earlier episodes."
                )
            openings = len({content_key(task["question"]) for task, _ in surveyed})
            # An id that is always the same names the game, and not the task.
            has_ids = len({own_id for _, own_id in surveyed}) > 1
            self._deciders[level] = "id" if has_ids else "content" if openings >= _ENOUGH_TO_SPLIT else "seed"
        return self._deciders[level]


class WithEnvironment:
    """A source whose tasks each have a seed, and end with the text that `episodes.environment` returns from `reset`."""

    def __init__(self, source: Source, resetter: Resetter) -> None:
        self.name = source.name
        self._source = source
        self._resetter = resetter

    def tasks(self, split: Split, seed: int, slots: Iterator[Slot], exclude: Collection[str]) -> Iterator[Task]:
        theirs, ours = itertools.tee(slots)
        for task, slot in zip(self._source.tasks(split, seed, theirs, exclude), ours, strict=False):
            # A row that is trained on again gets another seed. One that is scored always has the same.
            if split == "train" and task.get("environment_seed") is None:
                task = task | {"environment_seed": derive_seed(seed, task["id"], slot.turn) % SEEDS}
            yield self.opened(task)

    def opened(self, task: Task) -> Task:
        seed = seed_of(task)
        text = self._resetter.opening(seed, row=reset_arguments(task))["appended"]
        if not (task["question"] + text).strip():
            raise InputError(
                f"{self.name}, task {task['id']}: has no question, and {self._resetter.host.named.environment} returns "
                f"none from reset. If its column has an unusual name: {how_to_map('question', 'NAME')}"
            )
        task = with_opening(task, given=beside_columns(task), appended=digest(text))
        text = text and _closing_space(task) + text
        if task.get("messages"):
            messages = json.loads(task["messages"])
            asked = next(message for message in reversed(messages) if message["role"] == "user")
            asked["content"] += text
            task["messages"] = json.dumps(messages)
        return task | {"question": task["question"] + text, "environment_seed": seed}


def _closing_space(task: Task) -> str:
    """The spaces and line breaks that were trimmed from the question's cell, and set it apart from what follows."""
    for cell in row_of(task).values():
        last = cell[-1] if isinstance(cell, list) and cell else cell
        text = last.get("content") if isinstance(last, dict) else last
        if isinstance(text, str) and text.strip() == task["question"]:
            return text[len(text.rstrip()) :]
    return ""
