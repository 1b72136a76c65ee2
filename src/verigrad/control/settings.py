"""Every key of a control pipeline, which is one that names an `environment`. docs/control.md says what each means."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from verigrad.algorithms.losses import VALUE_LOSS
from verigrad.algorithms.robustness import Robustness
from verigrad.config.credentials import FunctionEntry
from verigrad.config.explain import homes_of
from verigrad.config.schema import Optimiser, Pipeline, Plateau, Schedule, Validation
from verigrad.config.text_settings import TextSettings
from verigrad.config.values import (
    ByName,
    Count,
    CountOrZero,
    Fraction,
    Integer,
    Listed,
    NotNegative,
    Number,
    Positive,
    Section,
)
from verigrad.types import KindName, Metric

MAX_STEPS_A_ROUND = 2**22
_Episodes = Annotated[Integer, Field(ge=1, le=10_000)]


class Environment(FunctionEntry):
    max_episode_steps: Count | None = None
    normalize_observations: bool = True
    normalize_rewards: bool = True


class Network(Section):
    name: Literal["mlp"] = "mlp"
    hidden: Annotated[list[Annotated[Integer, Field(ge=1, le=8192)]], Field(max_length=16)] = [64, 64]


class Stepping(Section):
    name: Literal["local"] = "local"
    n_envs: Annotated[Integer, Field(ge=1, le=1024)] = 8
    n_steps: Count = 256


class ControlPpo(Section):
    name: str = "ppo"
    eps_low: Fraction = 0.2
    eps_high: NotNegative = 0.2
    gamma: Fraction = 0.99
    gae_lambda: Fraction = 0.95
    value_clip: Positive | None = 0.5
    value_coef: NotNegative = 0.5
    entropy_coef: NotNegative = 0.01

    draws: ClassVar[int] = 1
    given: ClassVar[None] = None


class Adversary(Robustness):
    objective: Literal["kl", "policy_loss"] = "kl"


class SaPpo(ControlPpo):
    name: str = "sa-ppo"
    robustness: Adversary = Adversary()


_ALGORITHMS = {"ppo": ControlPpo, "sa-ppo": SaPpo}


class ControlTraining(Optimiser):
    minibatches: Count = 8
    epochs: Count = 10
    learning_rate: Positive = 3e-4
    warmup_updates: CountOrZero = 0
    adam_beta2: Annotated[Number, Field(ge=0, lt=1)] = 0.999
    max_grad_norm: Positive = 0.5


class ControlEvaluation(Validation):
    size: _Episodes = 50
    validation_size: _Episodes = 5
    every: Count = 10
    epsilon: NotNegative = 0.075
    radii: Annotated[list[Positive], Field(max_length=50), *Listed] | None = None

    @property
    def other_radii(self) -> list[float]:
        """For the plot of return against radius."""
        radii = [self.epsilon / 2, self.epsilon * 2] if self.radii is None else self.radii
        return sorted(set(radii) - {0, self.epsilon})


class ControlPlateau(Plateau):
    # Returns often rest for a long time before they rise again.
    enabled: bool = False

    is_relative = True


class ControlPipeline(Pipeline):
    rounds: Count = 50
    environment: Environment
    model: Network = Network()
    sampler: Stepping = Stepping()
    algorithm: Annotated[ControlPpo, ByName("ppo", tuple(_ALGORITHMS), _ALGORITHMS.get)] = ControlPpo()
    training: ControlTraining = ControlTraining()
    evaluation: ControlEvaluation = ControlEvaluation()
    plateau: ControlPlateau = ControlPlateau()

    # The rest is what the loop asks of any pipeline. This kind has one phase, and no schedule.
    kind: ClassVar[KindName] = "control"
    phases: ClassVar[dict[str, Any]] = {}
    schedule: ClassVar[Schedule] = Schedule()

    @property
    def groups_a_round(self) -> int:
        return self.sampler.n_envs

    @property
    def samples_a_draw(self) -> int:
        return self.sampler.n_envs * self.sampler.n_steps

    @property
    def method(self) -> str:
        return self.algorithm.name.upper()

    @property
    def subject(self) -> str:
        return self.environment.name

    @property
    def robustness(self) -> Adversary | None:
        return getattr(self.algorithm, "robustness", None)

    @property
    def score(self) -> str:
        return "validation_worst_return" if self.robustness else "validation_return"

    @property
    def metrics(self) -> dict[str, Metric]:
        return {"value_loss": VALUE_LOSS, **Adversary.metrics}

    @classmethod
    def home_of(cls, key: str, section: type[Section]) -> str | None:
        if not homes_of(key, cls) and (key in ("group_size", "beta") or homes_of(key, TextSettings)):
            return "It is for a language model, and this pipeline has an environment."
        return None

    def conflicts(self) -> dict[tuple[str, ...], str]:
        steps = self.samples_a_draw
        if self.evaluation.other_radii and not self.evaluation.epsilon:
            return {("evaluation", "radii"): "evaluation.epsilon is 0, which turns the attacks off"}
        if steps > MAX_STEPS_A_ROUND:
            return {("sampler", "n_steps"): f"a round takes {steps:,} steps, and the limit is {MAX_STEPS_A_ROUND:,}"}
        if self.max_samples is not None and self.max_samples < steps:
            return {("sampler", "n_steps"): f"a round takes {steps:,} steps, which is over max_samples"}
        if (rows := steps // self.training.minibatches) < 2:
            return {("training", "minibatches"): f"each needs two steps or more, and a round has {steps:,}"}
        return self.robustness.conflicts(rows, "steps") if self.robustness else {}
