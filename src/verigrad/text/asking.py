"""Put new questions to a trained policy, prompted as it was in training."""

import json
import logging
import re
from collections.abc import Mapping
from contextlib import nullcontext
from functools import cached_property
from typing import Any

from verigrad.config.text_settings import SourceEntry
from verigrad.envs.episodes.environment_tasks import EnvironmentSource, Resetter, WithEnvironment
from verigrad.envs.episodes.opening import SEEDS, columns_of, opening_of
from verigrad.envs.sources.conversations import listed_tools
from verigrad.model.loading import untrained_weights
from verigrad.model.renderer import around_question, own_system
from verigrad.model.sampler import Request
from verigrad.problems.verifiers.cells import RowError, as_text, row_of
from verigrad.text.actor import Actor
from verigrad.text.long_prompts import fits
from verigrad.text.plain_chat import blank_task
from verigrad.text.question_form import QuestionForm, drawn_form, question_forms, shared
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
        forms = question_forms(adapter)
        self._entry = self._choose_source(source, forms)
        self._form = forms.get(self._entry.label) or drawn_form(self._config, self._entry)
        if example := self._form.unexplained:
            logger.warning("Some of the run's questions have text from other columns, as in: %.400r", example)
        self._system = system
        try:
            self._row = self._form.row_with(columns)
        except RowError as error:
            raise InputError(f"--column: {error}") from error

    def _choose_source(self, name: str | None, forms: Mapping[str, QuestionForm]) -> SourceEntry:
        config = self._config
        entries = {entry.label: entry for entry in config.tasks.entries}
        if name is None:
            has_own_examples = self._runtime.examples and not config.episodes.examples
            if len(entries) > 1 and (has_own_examples or config.has_turns or not shared(map(_look, forms.values()))):
                raise InputError(f"--source: each source has its own prompt, so name one of: {', '.join(entries)}.")
            return entries[next(iter(forms or entries))]
        matching = [label for label in entries if name == label] or [
            label for label in entries if label.endswith((f"/{name}", f":{name}"))
        ]
        if len(matching) != 1:
            raise InputError(f"--source: '{name}' does not name one of the run's sources. {suggest(name, entries)}")
        return entries[matching[0]]

    @property
    def _takes_seeds(self) -> bool:
        return self._entry.is_environment or self._entry.name == self._config.episodes.environment

    @property
    def has_whole_row(self) -> bool:
        """Whether the columns that it was given need no question."""
        return not self._takes_seeds and self._form.is_whole(self._row)

    def task_for(self, question: str | None, place: str | None = None) -> Task:
        """The task that a question and the columns make. A line of input has a `place`, and may be a row in JSON."""
        if self._takes_seeds:
            return self._task_of_seed(question or "")
        try:
            task = self._task_of(self._row_for(question, may_be_row=bool(place)))
            task = self._opened(task) if self._config.episodes.environment else task
            self._refuse_too_long(task)
        except RowError as error:
            raise InputError(f"{place or 'ask'}: {error}") from error
        return task

    def _refuse_too_long(self, task: Task) -> None:
        renderer = self._runtime.renderer
        if not fits(renderer, task):
            answer, context = renderer.limits.max_new_tokens, renderer.context_length
            raise RowError(f"the prompt and an answer of {answer:,} tokens do not fit the model's {context}.")

    def _row_for(self, question: str | None, *, may_be_row: bool) -> Row:
        row = self._row
        if question and may_be_row and (cells := self._form.cells_in(question)):
            row = self._form.row_with(cells, row)
        elif question:
            row = self._form.with_question(row, question)
        self._form.refuse_missing(row)
        return row

    def _task_of(self, row: Row) -> Task:
        made, known = self._form.task_of(row), self._form.known
        if not (made["question"] or self._config.episodes.environment):
            raise RowError("the question is empty.")
        # What all the known tasks have is part of how the source's questions are asked.
        turns, prefill = around_question(made)
        system = self._system or own_system(made) or shared(map(own_system, known))
        prefill = prefill or shared(around_question(task)[1] for task in known) or ""
        history = [turn for turn in turns if turn["role"] != "system"]
        task = blank_task(self._entry.label, made["question"], system, prefill, history) | {"row": made["row"]}
        if self._config.has_turns or not any(each["transcript"] for each in known):
            return task
        tools = listed_tools(row["tools"]) if as_text(row.get("tools")) else self._shared_tools
        # Only a task that has a transcript lists its row's tools.
        return task | {"row": json.dumps(row_of(task) | {"tools": tools}), "transcript": "[]"} if tools else task

    @cached_property
    def _shared_tools(self) -> Any:
        each = [self._runtime.renderer.tools_of(task) for task in self._form.known]
        if all(each) and not shared(each):
            raise RowError("each of the run's tasks lists its own tools. Give --column 'tools=JSON'.")
        return shared(each)

    def _task_of_seed(self, text: str) -> Task:
        config, entry = self._config, self._entry
        if not re.fullmatch(r"[0-9]{1,10}", text) or int(text) >= SEEDS:
            raise InputError(f"{entry.name} writes its own questions. In place of one, give a seed, such as 7.")
        environment = EnvironmentSource(entry.name, Resetter.of(config), may_be_silent=True)
        level = opening_of(self._form.known[0]).level
        task = environment.task_of_seed(int(text), level) | {"id": "asked", "source": entry.label}
        if config.episodes.environment in (None, entry.name):
            return task
        return WithEnvironment(environment, Resetter.of(config)).opened(task)

    def _opened(self, task: Task) -> Task:
        """The task with what the environment's `reset` adds to it."""
        resetter = Resetter.of(self._config)
        try:
            return WithEnvironment(EnvironmentSource(self._entry.label, resetter), resetter).opened(task)
        except InputError as error:
            cells = "; ".join(f"{name}={cell!s:.40}" for name, cell in columns_of(self._form.known[0]).items())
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


def _look(form: QuestionForm) -> tuple[object, ...]:
    """All that a source adds to a question, but for its examples."""
    around = shared(map(own_system, form.known)), shared(around_question(task)[1] for task in form.known)
    return None if form.is_one_cell else form.pattern["question"], *around
