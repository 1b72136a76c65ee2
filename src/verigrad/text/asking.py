"""Put new questions to a trained policy, prompted as it was in training."""

import json
import logging
import re
from collections.abc import Mapping
from contextlib import nullcontext
from functools import cached_property

from verigrad.envs.episodes.environment_tasks import EnvironmentSource, Resetter, WithEnvironment
from verigrad.envs.episodes.opening import SEEDS, columns_of, opening_of
from verigrad.model.loading import untrained_weights
from verigrad.model.renderer import around_question, own_system
from verigrad.model.sampler import Request
from verigrad.problems.verifiers.cells import plain_name, row_of
from verigrad.text.actor import Actor
from verigrad.text.plain_chat import blank_task, how_to_ask, shared
from verigrad.text.runtime import TextRuntime
from verigrad.text.stages import TEXT_STAGES
from verigrad.text.trained_adapter import TrainedAdapter
from verigrad.types import Row, Task, Weights
from verigrad.util.errors import InputError, suggest

logger = logging.getLogger(__name__)


class Asker:
    """The model is loaded for the first question, and kept. No verifier is called, since no answer is known."""

    def __init__(
        self, adapter: TrainedAdapter, source: str | None, columns: Mapping[str, str], system: str | None
    ) -> None:
        self._config = adapter.pinned()
        self._runtime = TextRuntime(self._config, TEXT_STAGES, adapter.split("examples").to_pylist())
        self._source = self._choose_source(source)
        # What all of these have, such as a system message, is part of how the source's questions are asked.
        self._known = [task for task in adapter.split("validation").to_pylist() if task["source"] == self._source]
        self._system = system or shared(map(own_system, self._known))
        self._prefill = shared(around_question(task)[1] for task in self._known)
        if advice := how_to_ask(self._config, self._known):
            logger.warning("%s", advice)
        self._row = self._row_with(columns)

    def _choose_source(self, name: str | None) -> str:
        config = self._config
        labels = [entry.label for entry in config.tasks.entries]
        if name is None:
            has_own_examples = self._runtime.examples and not config.episodes.examples
            if len(labels) > 1 and (has_own_examples or config.has_turns):
                raise InputError(f"--source: each source has its own prompt, so name one of: {', '.join(labels)}.")
            return labels[0]
        matching = [label for label in labels if name == label] or [
            label for label in labels if label.endswith((f"/{name}", f":{name}"))
        ]
        if len(matching) != 1:
            raise InputError(f"--source: '{name}' does not name one of the run's sources. {suggest(name, labels)}")
        return matching[0]

    def _row_with(self, columns: Mapping[str, str]) -> Row:
        prompt, given = self._config.prompt, set(map(plain_name, columns))
        # An environment's `reset` may take any column.
        for name in () if self._config.episodes.environment else columns:
            if plain_name(name) not in map(plain_name, prompt.columns):
                advice = suggest(name, prompt.columns) if prompt.columns else "It names none."
                raise InputError(f"--column {name}: the run's prompt.question has no such column. {advice}")
        in_rows = {plain_name(column) for task in self._known for column in row_of(task)}
        for name in prompt.columns:
            if plain_name(name) not in given and {plain_name(name), plain_name(name.partition(".")[0])} & in_rows:
                raise InputError(f"The run's prompt.question has the column {{{name}}}. Give --column '{name}=TEXT'.")
        return {name: self._cell(name, text) for name, text in columns.items()}

    def _cell(self, name: str, text: str) -> object:
        """A cell is text, unless the source's own cells in that column are not."""
        if all(isinstance(columns_of(task).get(name, ""), str | None) for task in self._known):
            return text
        try:
            return json.loads(text)
        except ValueError:
            raise InputError(f"--column {name}: the run's tasks have no text there, so give JSON, such as 7.") from None

    def task_for(self, question: str) -> Task:
        config = self._config
        entry = next(each for each in config.tasks.entries if each.label == self._source)
        if entry.is_environment or entry.name == config.episodes.environment:
            if not re.fullmatch(r"[0-9]{1,10}", question) or int(question) >= SEEDS:
                raise InputError(f"{entry.name} writes its own questions. In place of one, give a seed, such as 7.")
            level = opening_of(self._known[0]).level if self._known else None
            environment = EnvironmentSource(entry.name, Resetter.of(config), may_be_silent=True)
            task = environment.task_of_seed(int(question), level) | {"id": "asked", "source": self._source}
            if config.episodes.environment in (None, entry.name):
                return task
            return WithEnvironment(environment, Resetter.of(config)).opened(task)
        task = blank_task(self._source, question, self._system, self._prefill) | {"row": json.dumps(self._row)}
        if tools := shared(self._runtime.renderer.tools_of(each) for each in self._known if not config.has_turns):
            # Only a task that has a transcript lists its row's tools.
            task |= {"row": json.dumps(self._row | {"tools": tools}), "transcript": "[]"}
        return self._opened(task) if config.episodes.environment else task

    def _opened(self, task: Task) -> Task:
        """The task with what the environment's `reset` adds to it."""
        resetter = Resetter.of(self._config)
        try:
            return WithEnvironment(EnvironmentSource(self._source, resetter), resetter).opened(task)
        except InputError as error:
            cells = "; ".join(
                f"{name}={cell!s:.40}" for known in self._known[:1] for name, cell in columns_of(known).items()
            )
            advice = f"\nGive what reset needs with --column. One of the run's tasks has: {cells}" if cells else ""
            raise InputError(f"{error}{advice}") from error

    def answer(self, task: Task, *, untrained: bool = False) -> Row:
        """The greedy answer. The untrained model gets the solved examples, even if the trained one needs none."""
        runtime = self._runtime.showing_examples(True) if untrained else self._runtime
        actor = Actor(runtime.sampler.engine, lambda _, prompt: Request(prompt, 1, 0, temperature=0))
        with runtime.learner.policy.using(self._untrained) if untrained else nullcontext():
            (episode,) = runtime.player.play(actor, runtime.renderer, [task | {"round": 0, "group": 0}], 0)
        reply = runtime.renderer.split(episode.completion or "")
        row: Row = {
            "answer": reply.text.strip(),
            "thoughts": reply.thoughts or None,
            "stop_reason": episode.stop_reason,
        }
        if episode.transcript:
            outcome = json.loads(episode.outcome or "null")
            row |= {"ending": episode.ending, "transcript": json.loads(episode.transcript), "outcome": outcome}
        return row

    @cached_property
    def _untrained(self) -> Weights:
        return untrained_weights(self._runtime.learner.policy, self._config.model)

    def close(self) -> None:
        self._runtime.close()
