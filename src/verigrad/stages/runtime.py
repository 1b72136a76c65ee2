"""What stays in memory from stage to stage."""

import copy
import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from verigrad.config.schema import Pipeline
from verigrad.errors import InputError
from verigrad.hashing import derive_seed
from verigrad.policy.load import load_base, make_policy
from verigrad.policy.policy import Weights
from verigrad.policy.prompts import encode_prompt
from verigrad.problems.curriculum import Ladder
from verigrad.problems.source import TaskSource
from verigrad.rewards.judge import Judge
from verigrad.sampling.interface import Completion, Limits, Sampler
from verigrad.sampling.local import LocalSampler
from verigrad.sources.mix import task_source
from verigrad.store.adapters import read_adapter
from verigrad.tables.columns import Row


class PromptTooLongError(InputError):
    pass


# Not a dataclass: Prefect would walk through one, model and all, on every task call.
class Runtime:
    def __init__(self, config: Pipeline, examples: Sequence[Row]) -> None:
        self.config = config
        self.examples = examples
        rule = config.curriculum
        self.ladder = Ladder(config.tasks.levels, rule.mastery, rule.easier_share) if rule.enabled else None

        model, lora, sampler, training = config.model, config.lora, config.sampler, config.training
        # A folder's revision is only a hash. A Hub commit is saved with the adapter, so PEFT loads the same base.
        commit = None if Path(model.name).is_dir() else model.revision
        self.policy = make_policy(
            *load_base(model.name, commit, model.dtype, model.device),
            rank=lora.rank,
            alpha=lora.alpha,
            targets=lora.targets,
            seed=derive_seed(config.seed, "adapter"),
            fast=model.fast_path,
            revision=commit,
        )
        if lora.start:
            self.policy.start_from(read_adapter(Path(lora.start), self.policy))
        self.sampler: Sampler = LocalSampler(self.policy, sampler.batch_tokens)
        self.optimizer = torch.optim.AdamW(
            self.policy.parameters.values(),
            betas=(training.adam_beta1, training.adam_beta2),
            weight_decay=training.weight_decay,
        )
        self.ema: Weights | None = self.policy.weights() if config.ema.enabled else None
        # The number of optimiser steps so far.
        self.policy_version = 0

    @cached_property
    def source(self) -> TaskSource:
        return task_source(self.config)

    @cached_property
    def judge(self) -> Judge:
        return Judge.of(self.config)

    @property
    def limits(self) -> Limits:
        sampler = self.config.sampler
        return Limits(sampler.max_new_tokens, sampler.min_new_tokens, tuple(sampler.stop))

    def asking(self, config: Pipeline) -> "Runtime":
        """The same policy, with another pipeline's prompts, limits and verifiers."""
        other = copy.copy(self)
        other.config, other.examples, other.judge = config, [], Judge.of(config)
        return other

    def follow_curriculum(self, round_number: int, answers: Sequence[Row]) -> dict[str, int]:
        """A validation that was made only because a run ended there is left out, so extending it changes nothing."""
        is_regular = round_number % self.config.evaluation.every == 0
        return self.ladder.observe(answers) if self.ladder and is_regular else {}

    def prompt_ids(self, task: Mapping[str, Any]) -> tuple[int, ...]:
        prompt = self.config.prompt
        solved = [(prompt.asked(row), prompt.answered(row)) for row in self.examples if row["source"] == task["source"]]
        turns = json.loads(task["messages"])[:-1] if task.get("messages") else []
        ids = encode_prompt(
            self.policy.tokenizer, prompt.asked(task), solved, prompt.system, chat=prompt.chat, turns=turns
        )
        room = self.policy.context_length
        if room is not None and len(ids) + self.limits.max_new_tokens > room:
            raise PromptTooLongError(
                f"{task['source']}, task {task['id']}: a prompt of {len(ids)} tokens and an answer of "
                f"{self.limits.max_new_tokens} do not fit the model's {room}. "
                "Lower prompt.examples or sampler.max_new_tokens."
            )
        return tuple(ids)

    def text_of(self, completion: Completion) -> str:
        ids = completion.ids[:-1] if completion.stop_reason == "end_token" else completion.ids
        return str(self.policy.tokenizer.decode(ids, skip_special_tokens=True))
