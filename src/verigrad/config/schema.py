"""What every kind of pipeline has. docs/configuration.md explains each key."""

import re
from abc import abstractmethod
from datetime import datetime
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self
from zoneinfo import available_timezones

from cronsim import CronSim, CronSimError
from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from verigrad.config.tracker_settings import Trackers
from verigrad.config.values import (
    Budget,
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
from verigrad.types import KindName, Metric
from verigrad.util.errors import nearest

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_UNITS = "s|secs?|seconds?|m|mins?|minutes?|h|hours?|d|days?|w|weeks?"


def _as_seconds(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if not (match := re.fullmatch(rf"(\d+(?:\.\d+)?) ?({_UNITS})?", value.strip())):
        raise ValueError("expected seconds, or a number and a unit, such as 30m, 6h or 1d")
    return float(match[1]) * _SECONDS[(match[2] or "s")[0]]


def _valid_cron(expression: str) -> str:
    """Prefect alone would accept the 30th of February, and then never start a run."""
    if expression in ("@hourly", "@daily", "@weekly", "@monthly"):
        return expression
    try:
        if len(expression.split()) != 5:
            raise CronSimError("Wrong number of fields")
        CronSim(expression, datetime.now())
    except CronSimError as error:
        raise ValueError(f"{str(error).lower()}. Expected five fields, such as '0 2 * * *'") from error
    return expression


def _known_zone(name: str) -> str:
    if name != "UTC" and name not in (zones := available_timezones()):
        raise ValueError(f"there is no such time zone. Did you mean '{nearest(name, {'UTC', *zones})}'?")
    return name


class Schedule(Section):
    cron: Annotated[list[Annotated[Text, AfterValidator(_valid_cron)]], *Listed] = []
    interval: Annotated[Number, Field(ge=1, le=366 * _SECONDS["d"]), BeforeValidator(_as_seconds)] | None = None
    timezone: Annotated[Text, AfterValidator(_known_zone)] = "UTC"

    @property
    def is_set(self) -> bool:
        return bool(self.cron or self.interval)

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if self.cron and self.interval:
            raise ValueError("give cron or interval, not both")
        return self


class Optimiser(Section):
    minibatches: Count = 1
    epochs: Count = 1
    learning_rate: Positive = 5e-4
    warmup_updates: CountOrZero = 4
    decay_fraction: Fraction = 0.0
    adam_beta1: Annotated[Number, Field(ge=0, lt=1)] = 0.9
    adam_beta2: Annotated[Number, Field(ge=0, lt=1)] = 0.99
    weight_decay: NotNegative = 0.0
    max_grad_norm: Positive = 1.0


class Plateau(Section):
    enabled: bool = True
    window: Annotated[Integer, Field(ge=2, le=1000)] = 4
    threshold: Fraction = 0.03
    min_rounds: CountOrZero = 20

    # Whether the score has no fixed scale, so that its range counts as a share of the largest.
    is_relative: ClassVar[bool] = False


class Validation(Section):
    """What the `evaluation` section of every kind has."""

    seed: Seed | None = None
    size: int
    validation_size: int
    every: int


class Pipeline(Section):
    """The settings that the loop reads. Each kind's own class extends it."""

    seed: Seed = 0
    rounds: Count = 20
    max_samples: Budget | None = None
    # No dump of the settings has it, so it is no part of what a run is, or of what a step depends on.
    tracking: Trackers = Field(default=[], exclude=True)

    kind: ClassVar[KindName]

    if TYPE_CHECKING:
        # Each kind declares these itself.
        @property
        def algorithm(self) -> Any: ...
        @property
        def robustness(self) -> Any: ...
        @property
        def training(self) -> Optimiser: ...
        @property
        def evaluation(self) -> Validation: ...
        @property
        def plateau(self) -> Plateau: ...
        @property
        def schedule(self) -> Schedule: ...
        @property
        def phases(self) -> dict[str, Any]: ...

    @property
    @abstractmethod
    def subject(self) -> str:
        """The name of the model or the environment."""

    @property
    @abstractmethod
    def method(self) -> str:
        """The algorithms by name, such as "SFT, then GRPO"."""

    @property
    @abstractmethod
    def score(self) -> str:
        """The column of the metrics that the best checkpoint and a plateau are judged by."""

    @property
    @abstractmethod
    def groups_a_round(self) -> int:
        """How many groups fill a batch."""

    @property
    @abstractmethod
    def samples_a_draw(self) -> int:
        """What one draw of tasks takes from `max_samples`."""

    @abstractmethod
    def conflicts(self) -> dict[tuple[str, ...], str]:
        """Keys whose value is in range but does not go with another section's, each with the cause."""

    @property
    @abstractmethod
    def metrics(self) -> dict[str, Metric]:
        """The figures that its algorithms add, by column."""

    @classmethod
    def home_of(cls, key: str, section: type[Section]) -> str | None:
        """A sentence on where a key belongs that `section` does not have, if this kind has one to add."""
        return None

    def overruled(self, written: dict[str, Any]) -> dict[tuple[str, ...], tuple[str, Any]]:
        """Keys whose written value was replaced, each with the cause and the value that it has."""
        return {}

    def in_phase(self, name: str | None) -> Self:
        """The settings that hold while that phase runs. None is the one phase of a pipeline that names none."""
        return self

    @property
    def by_phase(self) -> dict[str | None, Self]:
        return {name: self.in_phase(name) for name in self.phases or [None]}

    @property
    def total_rounds(self) -> int:
        return sum(phase.rounds for phase in self.by_phase.values())

    @property
    def planned_rounds(self) -> int:
        """What every schedule runs towards: `rounds`, unless `max_samples` is spent sooner."""
        return min(self.rounds, self.max_samples // self.samples_a_draw) if self.max_samples else self.rounds

    @property
    def follows_run_length(self) -> bool:
        """Whether an update depends on how many rounds are planned."""
        return bool(self.training.decay_fraction or (self.robustness and self.robustness.follows_run_length))

    @property
    def saved_policies(self) -> tuple[str, ...]:
        return "final", "best"

    @property
    def evaluation_seed(self) -> int:
        """For the validation and hold-out tasks, and their samples."""
        return self.seed if self.evaluation.seed is None else self.evaluation.seed
