"""What stays in memory from stage to stage."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from verigrad.config.schema import Pipeline
from verigrad.errors import InputError
from verigrad.hashing import derive_seed
from verigrad.policy.load import load_base, make_policy
from verigrad.policy.policy import Weights
from verigrad.policy.prompts import encode_prompt
from verigrad.problems import FAMILIES, VERIFIERS
from verigrad.problems.source import TaskSource
from verigrad.sampling.interface import Completion, Limits, Sampler
from verigrad.sampling.local import LocalSampler
from verigrad.store.adapters import read_adapter
from verigrad.tables.columns import Row


# Not a dataclass: Prefect would walk through one, model and all, on every task call.
class Runtime:
    def __init__(self, config: Pipeline, examples: Sequence[Row]) -> None:
        self.config = config
        self.examples = examples
        self.source = TaskSource([FAMILIES[name] for name in config.tasks.families], config.tasks.levels)
        self.verifiers = dict(VERIFIERS)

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
        self.limits = Limits(sampler.max_new_tokens, sampler.min_new_tokens, tuple(sampler.stop))
        self.optimizer = torch.optim.AdamW(
            self.policy.parameters.values(),
            betas=(training.adam_beta1, training.adam_beta2),
            weight_decay=training.weight_decay,
        )
        self.ema: Weights | None = self.policy.weights() if config.ema.enabled else None
        # The number of optimiser steps so far.
        self.policy_version = 0

    def prompt_ids(self, task: Mapping[str, Any]) -> tuple[int, ...]:
        solved = [(row["question"], row["answer"]) for row in self.examples if row["category"] == task["category"]]
        prompt = self.config.prompt
        ids = encode_prompt(self.policy.tokenizer, task["question"], solved, prompt.system, chat=prompt.chat)
        room = self.policy.context_length
        if room is not None and len(ids) + self.limits.max_new_tokens > room:
            raise InputError(
                f"A prompt of {len(ids)} tokens and an answer of {self.limits.max_new_tokens} do not fit the model's "
                f"{room}. Lower prompt.examples or sampler.max_new_tokens."
            )
        return tuple(ids)

    def text_of(self, completion: Completion) -> str:
        ids = completion.ids[:-1] if completion.stop_reason == "end_token" else completion.ids
        return str(self.policy.tokenizer.decode(ids, skip_special_tokens=True))
