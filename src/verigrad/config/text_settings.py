"""The sections of a language model's pipeline that its model, tasks and rewards read."""

from typing import Annotated, Literal, TypeVar

from pydantic import Field

from verigrad.config.prompt import Prompt
from verigrad.config.reward import Reward
from verigrad.config.sampler import Sampler
from verigrad.config.schedule import Schedule
from verigrad.config.schema import Optimiser, Pipeline, Plateau, Validation
from verigrad.config.tasks import Benchmarks, Curriculum, Retention, Tasks
from verigrad.config.values import (
    Count,
    Integer,
    Listed,
    Number,
    Positive,
    Section,
    Text,
)

MAX_TASKS_PER_FAMILY = 5000
Perturbation = Literal["embedding", "typos", "case", "reordered", "irrelevant"]


class Model(Section):
    name: Text
    revision: Text | None = None
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    device: Literal["auto", "cpu", "cuda"] = "auto"
    fast_path: bool = True
    quantization: Literal["nf4"] | None = None
    activation_checkpointing: bool = False
    parallel: Literal["ddp", "fsdp"] = "ddp"


class Lora(Section):
    enabled: bool = True
    rank: Annotated[Integer, Field(ge=1, le=1024)] = 8
    alpha: Count = 16
    targets: Annotated[list[Text], Field(min_length=1), *Listed] | None = None
    start: Text | None = None


class Training(Optimiser):
    prompts_per_round: Count = 8
    micro_batch_tokens: Count = 1024
    max_rounds_without_signal: Count = 3


class Ema(Section):
    enabled: bool = False
    tau: Annotated[Number, Field(gt=0, le=1)] = 0.05


class Evaluation(Validation):
    size: Count = 300
    validation_size: Count = 96
    every: Count = 5
    k: Annotated[Integer, Field(ge=1, le=4096)] = 4
    temperature: Annotated[Number, Field(ge=0.01, le=100)] = 1.0
    perturbations: Annotated[list[Perturbation], *Listed] | None = None
    epsilon: Positive = 0.075


class Promotion(Section):
    size: Count = 300
    significance: Annotated[Number, Field(gt=0, le=1)] = 0.05


class TextSettings(Pipeline):
    """`TextPipeline` adds the algorithm and the phases."""

    model: Model
    lora: Lora = Lora()
    tasks: Tasks = Tasks()
    reward: Reward = Reward()
    curriculum: Curriculum = Curriculum()
    prompt: Prompt = Prompt()
    sampler: Sampler = Sampler()
    training: Training = Training()
    ema: Ema = Ema()
    evaluation: Evaluation = Evaluation()
    retention: Retention = Retention()
    benchmarks: Benchmarks = Benchmarks()
    plateau: Plateau = Plateau()
    schedule: Schedule = Schedule()
    promotion: Promotion = Promotion()

    @property
    def groups_a_round(self) -> int:
        return self.training.prompts_per_round

    @property
    def subject(self) -> str:
        return self.model.name

    @property
    def saved_policies(self) -> tuple[str, ...]:
        return ("final", "best", "ema") if self.ema.enabled else ("final", "best")

    @property
    def retention_prompt(self) -> Prompt:
        return self.retention.prompt or self.prompt

    @property
    def tis_cap(self) -> float | None:
        """None where the sampler is the trainer's own model, and needs no correction."""
        return self.sampler.tis_cap if self.sampler.name == "vllm" else None

    @property
    def training_seed(self) -> int:
        """For the training tasks and their samples."""
        return self.seed if self.tasks.seed is None else self.tasks.seed


# For a function that returns changed settings of the class that it was given.
AnyText = TypeVar("AnyText", bound=TextSettings)
