"""Every key of a pipeline, with its default and its range. docs/configuration.md says what each means."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from verigrad.config.schedule import Schedule
from verigrad.config.sources import Benchmarks, Curriculum, Reward, Tasks
from verigrad.config.values import (
    Count,
    CountOrZero,
    Fraction,
    Integer,
    Listed,
    NotNegative,
    Number,
    Positive,
    Section,
    Seed,
    Text,
)

MAX_TASKS_PER_FAMILY = 5000
AggregationMode = Literal["sequence_mean", "token_mean", "constant_length"]


def _holding(slot: str) -> Callable[[str], str]:
    def check(template: str) -> str:
        if slot not in template:
            raise ValueError(f"it should hold {slot}")
        return template

    return check


class Model(Section):
    name: Text
    revision: Text | None = None
    dtype: Literal["float32", "bfloat16"] = "float32"
    device: Literal["auto", "cpu", "cuda"] = "auto"
    fast_path: bool = True


class Lora(Section):
    rank: Annotated[Integer, Field(ge=1, le=1024)] = 8
    alpha: Count = 16
    targets: Annotated[list[Text], Field(min_length=1), *Listed] | None = None
    start: Text | None = None


class Prompt(Section):
    examples: Annotated[Integer, Field(ge=0, le=100)] = 3
    system: Text | None = None
    chat: bool = True
    question: Annotated[str, AfterValidator(_holding("{question}"))] = "{question}"
    answer: Annotated[str, AfterValidator(_holding("{answer}"))] = "{answer}"

    def asked(self, task: Mapping[str, Any]) -> str:
        return self.question.replace("{question}", task["question"])

    def answered(self, task: Mapping[str, Any]) -> str:
        """A task's own answer, as a solved example shows it."""
        return re.sub(r"\{(answer|reasoning_steps)\}", lambda slot: task.get(slot[1]) or "", self.answer).strip()


class LocalSampler(Section):
    name: Literal["local"] = "local"
    temperature: Annotated[Number, Field(ge=0.01, le=100)] = 1.0
    top_k: Count | None = None
    top_p: Annotated[Number, Field(gt=0, le=1)] = 1.0
    max_new_tokens: Count = 32
    min_new_tokens: CountOrZero = 0
    stop: Annotated[list[Text], *Listed] = []
    batch_tokens: Count = 2048

    @model_validator(mode="after")
    def _room_for_the_shortest(self) -> Self:
        if self.min_new_tokens > self.max_new_tokens:
            raise ValueError(f"min_new_tokens ({self.min_new_tokens}) is over max_new_tokens ({self.max_new_tokens})")
        return self


class _GroupAlgorithm(Section):
    group_size: Annotated[Integer, Field(ge=2, le=4096)] = 16
    divide_by_std: bool = True
    eps_low: Fraction = 0.2
    eps_high: NotNegative = 0.2
    dual_clip: Annotated[Number, Field(gt=1)] | None = None
    aggregation: AggregationMode = "sequence_mean"
    beta: NotNegative = 0.01
    entropy_coef: NotNegative = 0.0
    dynamic_sampling: bool = False
    max_draws: Count = 10
    overlong_filtering: bool = False
    overlong_punishment: bool = False
    overlong_cache: Count | None = None


class Grpo(_GroupAlgorithm):
    name: Literal["grpo"] = "grpo"


class Dapo(_GroupAlgorithm):
    name: Literal["dapo"] = "dapo"
    eps_high: NotNegative = 0.28
    aggregation: AggregationMode = "token_mean"
    beta: NotNegative = 0.0
    dynamic_sampling: bool = True
    overlong_punishment: bool = True


def _grpo_unless_named(value: Any) -> Any:
    return {"name": "grpo", **value} if isinstance(value, dict) else value


class Training(Section):
    prompts_per_round: Count = 8
    minibatches: Count = 1
    epochs: Count = 1
    micro_batch_tokens: Count = 1024
    learning_rate: Positive = 5e-4
    warmup_updates: CountOrZero = 4
    decay_fraction: Fraction = 0.0
    adam_beta1: Annotated[Number, Field(ge=0, lt=1)] = 0.9
    adam_beta2: Annotated[Number, Field(ge=0, lt=1)] = 0.99
    weight_decay: NotNegative = 0.0
    max_grad_norm: Positive = 1.0
    max_rounds_without_signal: Count = 3


class Ema(Section):
    enabled: bool = False
    tau: Annotated[Number, Field(gt=0, le=1)] = 0.05


class Evaluation(Section):
    size: Count = 300
    validation_size: Count = 96
    every: Count = 5
    k: Annotated[Integer, Field(ge=1, le=4096)] = 4
    temperature: Annotated[Number, Field(ge=0.01, le=100)] = 1.0


class Plateau(Section):
    enabled: bool = True
    window: Annotated[Integer, Field(ge=2, le=1000)] = 4
    threshold: Fraction = 0.03
    min_rounds: CountOrZero = 20


class Promotion(Section):
    size: Count = 300
    significance: Annotated[Number, Field(gt=0, le=1)] = 0.05


class Pipeline(Section):
    seed: Seed = 0
    rounds: Count = 20
    model: Model
    lora: Lora = Lora()
    tasks: Tasks = Tasks()
    reward: Reward = Reward()
    curriculum: Curriculum = Curriculum()
    prompt: Prompt = Prompt()
    sampler: LocalSampler = LocalSampler()
    algorithm: Annotated[Grpo | Dapo, Field(discriminator="name"), BeforeValidator(_grpo_unless_named)] = Grpo()
    training: Training = Training()
    ema: Ema = Ema()
    evaluation: Evaluation = Evaluation()
    benchmarks: Benchmarks = Benchmarks()
    plateau: Plateau = Plateau()
    schedule: Schedule = Schedule()
    promotion: Promotion = Promotion()

    @property
    def training_seed(self) -> int:
        """For the training tasks and their samples. The other splits keep `seed`."""
        return self.seed if self.tasks.seed is None else self.tasks.seed

    @property
    def overlong_cache(self) -> int:
        """A fifth of the limit unless stated, as in DAPO's published settings."""
        return self.algorithm.overlong_cache or max(1, self.sampler.max_new_tokens // 5)

    def conflicts(self) -> dict[tuple[str, ...], str]:
        """Keys whose value is in range, but does not go with another section's."""
        found: dict[tuple[str, ...], str] = {}
        entries = self.tasks.entries
        most = MAX_TASKS_PER_FAMILY * len(entries)
        for section, key in [("evaluation", "size"), ("evaluation", "validation_size"), ("promotion", "size")]:
            if getattr(getattr(self, section), key) > most and any(entry.is_generated for entry in entries):
                found[section, key] = f"the limit is {MAX_TASKS_PER_FAMILY:,} tasks a family, so {most:,} here"
        if self.overlong_cache > self.sampler.max_new_tokens:
            found["algorithm", "overlong_cache"] = f"it is over sampler.max_new_tokens ({self.sampler.max_new_tokens})"
        if self.tasks.steps and {".", ". "} & set(self.sampler.stop):
            found["tasks", "steps"] = "a full stop in sampler.stop would end every answer after its first step"
        if self.curriculum.enabled:
            found |= self._curriculum_conflicts()
        return found

    def _curriculum_conflicts(self) -> dict[tuple[str, ...], str]:
        entries = self.tasks.entries
        if not (weights := [entry.weight for entry in entries if entry.is_generated]):
            return {("curriculum", "enabled"): "it needs a task family or a generator, and every source is a file"}
        least = math.ceil(len(self.tasks.levels) * sum(entry.weight for entry in entries) / min(weights))
        if self.evaluation.validation_size < least:
            return {("evaluation", "validation_size"): f"the curriculum needs {least} or more, to see every level"}
        return {}
