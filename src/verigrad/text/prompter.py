"""All that decides which prompts a model gets. It needs the tokenizer, and no weights."""

import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from random import Random
from typing import Any

from verigrad.envs.sources.locate import Snapshot, read_keys
from verigrad.envs.sources.mix import files_of, task_source
from verigrad.envs.sources.task_file import with_rehearsal
from verigrad.model.renderer import encode_prompt
from verigrad.model.sampling.interface import Limits
from verigrad.problems.task_source import CurriculumState, TaskSource
from verigrad.store.run_folder import RunFolder
from verigrad.text.settings import TextPipeline
from verigrad.types import PhaseStart, Row, Task
from verigrad.util.errors import InputError
from verigrad.util.hashing import derive_seed


class PromptTooLongError(InputError):
    pass


class Prompter:
    def __init__(
        self,
        config: TextPipeline,
        examples: Sequence[Row],
        tokenizer: Any,
        context_length: int | None,
        folder: RunFolder | None = None,
    ) -> None:
        self.pipeline = config
        self.examples = examples
        self.tokenizer = tokenizer
        self.context_length = context_length
        self.folder = folder
        self.phase = PhaseStart(next(iter(config.by_phase)), 0)
        self.config = config.in_phase(self.phase.name)
        rule = config.curriculum
        self.ladder = CurriculumState(config.tasks.levels, rule.mastery, rule.easier_share) if rule.enabled else None
        # By task id, prompts to use in place of those that the tasks give.
        self.prompts: Mapping[str, tuple[int, ...]] = {}
        # The tasks that come with their answers, once a stage has read them.
        self.given: Sequence[Task] | None = None

    @cached_property
    def source(self) -> TaskSource:
        """The phase's part of the pipeline's sources, whose splits are settled over all of them."""
        tasks = self.config.tasks
        by_name = {source.name: source for source in task_source(self.pipeline).sources}
        if tasks.snapshot:
            new = read_keys(Snapshot(tasks.snapshot).new)
            for name, file in files_of(self.pipeline).items():
                by_name[name] = with_rehearsal(file, new, tasks.rehearsal, self.examples)
        return TaskSource(
            [by_name[each.label] for each in tasks.entries], tasks.levels, [each.weight for each in tasks.entries]
        )

    @property
    def limits(self) -> Limits:
        sampler = self.config.sampler
        return Limits(sampler.max_new_tokens, sampler.min_new_tokens, tuple(sampler.stop))

    @property
    def room_for_prompts(self) -> int | None:
        return None if self.context_length is None else self.context_length - self.limits.max_new_tokens

    def solved_examples(self, task: Mapping[str, Any]) -> list[tuple[str, str]]:
        """The question and the reply of each. A reply starts with its prefill, as the model's own will."""
        prompt = self.config.prompt
        own = [row for row in self.examples if row["source"] == task["source"]]
        # Only a retention set has more.
        if len(own) > prompt.examples:
            own = Random(derive_seed("examples", task["question"])).sample(own, prompt.examples)
        return [(prompt.asked(row), f"{around_question(row)[1]} {prompt.answered(row)}".strip()) for row in own]

    def encode(self, task: Mapping[str, Any], question: str, solved: Sequence[tuple[str, str]]) -> tuple[int, ...]:
        """A prompt's ids, with `question` as the user's last message in the task's conversation."""
        prompt = self.config.prompt
        turns, prefill = around_question(task)
        ids = encode_prompt(
            self.tokenizer, question, solved, prompt.system, chat=prompt.chat, turns=turns, prefill=prefill
        )
        return tuple(ids)

    def prompt_ids(self, task: Mapping[str, Any]) -> tuple[int, ...]:
        if self.prompts:
            return self.prompts[task["id"]]
        ids = self.encode(task, self.config.prompt.asked(task), self.solved_examples(task))
        if self.room_for_prompts is not None and len(ids) > self.room_for_prompts:
            raise PromptTooLongError(
                f"{task['source']}, task {task['id']}: a prompt of {len(ids)} tokens and an answer of "
                f"{self.limits.max_new_tokens} do not fit the model's {self.context_length}. "
                "Lower prompt.examples or sampler.max_new_tokens."
            )
        return ids


def around_question(task: Mapping[str, Any]) -> tuple[list[dict[str, str]], str]:
    """The turns before a task's question, and the prefill after it."""
    messages = json.loads(task.get("messages") or "[]")
    if messages and messages[-1]["role"] == "assistant":
        return messages[:-2], messages[-1]["content"]
    return messages[:-1], ""
