"""What stays in memory from stage to stage."""

import copy
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from verigrad.algorithms.ppo import Critic
from verigrad.algorithms.supervised import Supervisor
from verigrad.config.algorithms import Ppo, Sft
from verigrad.envs.rewards.judge import Judge
from verigrad.model.adapters import read_adapter
from verigrad.model.embedding_shift import typical_embeddings
from verigrad.model.fast.compiled import compiler_version
from verigrad.model.fast.prefix_tree import shared_length
from verigrad.model.loading import load_policy, load_whole_weights
from verigrad.model.sampling.interface import Sampler
from verigrad.model.sampling.local import LocalSampler
from verigrad.model.vllm.discovery import with_chosen_sampler
from verigrad.model.vllm.remote import Pending, VllmSampler
from verigrad.store.parquet import read_table
from verigrad.store.run_folder import RunFolder
from verigrad.text.prompter import Prompter
from verigrad.text.settings import TextPipeline
from verigrad.types import Completion, PhaseStart, Row, Weights
from verigrad.util import ranks
from verigrad.util.memory import TokenBudget


# Not a dataclass: Prefect would walk through one, model and all, on every task call.
class Runtime(Prompter):
    def __init__(
        self, config: TextPipeline, examples: Sequence[Row], folder: RunFolder | None = None, *, is_guest: bool = False
    ) -> None:
        """`folder` is where a later phase finds the rollouts of earlier ones.

        A guest only reads it, and leaves alone the adapters that its run may have on a server.
        """
        config = with_chosen_sampler(config)
        # The other ranks are sent their weights.
        ranks.announce("load", config.model_dump(mode="json", exclude={"lora": {"start"}, "schedule": True}))
        self.policy = load_policy(config)
        super().__init__(config, examples, self.policy.tokenizer, self.policy.context_length, folder)
        self.sampler: Sampler = (
            VllmSampler(self.policy, config, folder.work if folder and not is_guest else None)
            if config.sampler.name == "vllm"
            else LocalSampler(self.policy, config.sampler.batch_tokens)
        )
        # The next round's answers, if they are being sampled already, and the version that they are sampled from.
        self.ahead: tuple[Pending, int] | None = None
        # The number of optimiser steps so far.
        self.policy_version = 0
        self._begin(self.phase)

    def enter(self, phase: PhaseStart) -> None:
        """A phase starts from the weights as they are, with everything else anew, as a run of its own would."""
        if phase != self.phase:
            self._begin(phase)
            vars(self).pop("source", None)

    def _begin(self, phase: PhaseStart) -> None:
        self.phase, self.config = phase, self.pipeline.in_phase(phase.name)
        self.reference = self.policy.weights() if phase.rounds_before else self.policy.initial_weights
        self.ema: Weights | None = self.policy.weights() if self.config.keeps_average else None
        self.critic = Critic(self.policy) if isinstance(self.config.algorithm, Ppo) else None
        self.trained = self.policy.parameters | dict(self.critic.named_parameters("critic") if self.critic else ())
        training, can_retry = self.config.training, not self.policy.is_sharded
        self.budget = TokenBudget(training.micro_batch_tokens, "training.micro_batch_tokens", can_retry=can_retry)
        self.optimizer = torch.optim.AdamW(
            self.trained.values(), betas=(training.adam_beta1, training.adam_beta2), weight_decay=training.weight_decay
        )
        self.given = None

    @property
    def device(self) -> torch.device:
        return self.policy.model.device

    def other_state(self) -> dict[str, Weights]:
        """What a checkpoint needs besides the trained weights and the optimiser."""
        return {"ema": self.ema or {}, "reference": self.reference if self.phase.rounds_before else {}}

    def load_other_state(self, stored: dict[str, Weights]) -> None:
        ema, reference = (
            {name: value.to(self.device) for name, value in stored.get(part, {}).items()}
            for part in ("ema", "reference")
        )
        self.ema, self.reference = ema or None, reference or self.reference

    def read_weights(self, folder: Path) -> Weights:
        return read_adapter(folder, self.policy)

    def untrained_weights(self) -> Weights:
        """Those with which the policy is `model.name` itself, whatever `lora.start` says."""
        if self.policy.has_adapter:
            return {name: torch.zeros_like(value) for name, value in self.policy.initial_weights.items()}
        return load_whole_weights(self.pipeline.model)

    def describe(self) -> Row:
        dtype = str(self.policy.model.dtype).removeprefix("torch.")
        compiler = compiler_version() if self.policy.compiled else None
        return {"fast_path": self.policy.fast, "compiler": compiler, "device": self.device.type, "dtype": dtype}

    def close(self) -> None:
        """Stop any server that the sampler has started."""
        self.sampler.close()

    def warm_up(self) -> None:
        """Importing TRL takes seconds, which are no part of a round's time."""
        if isinstance(self.config.algorithm, Sft):
            _ = self.supervisor

    @cached_property
    def supervisor(self) -> Supervisor:
        return Supervisor(self.policy)

    @cached_property
    def judge(self) -> Judge:
        path = self.folder and self.folder.split("validation")
        return Judge.of(self.pipeline, read_table(path, "split").to_pylist() if path and path.exists() else ())

    def asking(self, config: Any, examples: Sequence[Row] = ()) -> "Runtime":
        """The same policy, with another pipeline's prompts, limits and verifiers."""
        other = copy.copy(self)
        other.config, other.examples, other.judge = config, examples, Judge.of(config)
        return other

    def prompting(self, prompts: Mapping[str, tuple[int, ...]], sampler: Sampler) -> "Runtime":
        other = copy.copy(self)
        other.prompts, other.sampler, other.judge = prompts, sampler, self.judge
        return other

    @cached_property
    def embedding_size(self) -> tuple[float, int]:
        """The root mean square of an embedding's values, which is the unit of an attack's radius, and their number."""
        embeddings = typical_embeddings(self.policy)
        return embeddings.square().mean().sqrt().item(), embeddings.shape[1]

    def question_start(self, prompt: Sequence[int]) -> int:
        """Where a prompt leaves the system message and the solved examples, which no asker can change."""
        return min(len(prompt) - 1, max(shared_length(prompt, beginning) for beginning in self._beginnings))

    @cached_property
    def _beginnings(self) -> list[tuple[int, ...]]:
        blanks = [{"source": source, "question": ""} for source in {None, *(row["source"] for row in self.examples)}]
        return [self.encode(task, self.config.prompt.asked(task), self.solved_examples(task)) for task in blanks]

    def follow_curriculum(self, round_number: int, answers: Sequence[Row]) -> dict[str, int]:
        """A validation that was made only because a run ended there is left out, so extending it changes nothing."""
        is_regular = round_number % self.config.evaluation.every == 0
        return self.ladder.observe(answers) if self.ladder and is_regular else {}

    def text_of(self, completion: Completion) -> str:
        ids = completion.ids[:-1] if completion.stop_reason == "end_token" else completion.ids
        return str(self.policy.tokenizer.decode(ids, skip_special_tokens=True))
