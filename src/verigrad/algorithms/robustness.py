"""The `algorithm.robustness` section: training under attack, and how strong that is at each point of a run."""

import logging
import math
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import BeforeValidator, Field, model_validator

from verigrad.config.schema import Pipeline
from verigrad.config.values import Budget, NotNegative, Number, Section
from verigrad.types import Metric

logger = logging.getLogger(__name__)

_LAST_RESORT = 10_000
MAX_ATTACK_STEPS = 1000
_Share = Annotated[Number, Field(gt=0, le=1)]


class Scheduled(Section):
    """A value that moves from `start` to `end`, over a share of the run."""

    schedule: Literal["constant", "linear", "cosine"] = "linear"
    start: NotNegative
    end: NotNegative | None = None
    over: _Share = 1.0

    @model_validator(mode="before")
    @classmethod
    def _a_number_is_constant(cls, value: Any) -> Any:
        return value if isinstance(value, dict | cls) else {"schedule": "constant", "start": value}

    @model_validator(mode="after")
    def _has_an_end(self) -> Self:
        if self.schedule != "constant" and self.end is None:
            raise ValueError(f"a {self.schedule} schedule needs an end. For a constant, give the number alone")
        return self


class Strength(NamedTuple):
    epsilon: float
    robust_kl_coef: float
    pgd_steps: int

    @property
    def figures(self) -> dict[str, float]:
        names = ("current_epsilon", "robust_kl_coef", "pgd_steps")
        return {f"sa_ppo/{name}": value for name, value in zip(names, self, strict=True)}


def horizon(max_updates: int | None, total_steps: int | None, steps_so_far: int, steps_an_update: int) -> int:
    """The number of updates that the schedules are spread over, from the first of these that is known."""
    if max_updates is not None:
        return max(1, max_updates)
    if total_steps is not None:
        return max(1, total_steps // steps_an_update)
    guess = max(1, 2 * steps_so_far // steps_an_update) if steps_so_far else _LAST_RESORT
    logger.warning("The run's length is not known, so the attack's schedules assume %d updates.", guess)
    return guess


def value_after(value: Scheduled, updates: int, horizon: int) -> float:
    if value.schedule == "constant" or value.end is None:
        return value.start
    if (done := updates / (value.over * horizon)) >= 1:
        return value.end
    return value.start + (value.end - value.start) * (
        done if value.schedule == "linear" else (1 - math.cos(math.pi * done)) / 2
    )


class Robustness(Section):
    epsilon: Scheduled = Scheduled(schedule="constant", start=0.075)
    robust_kl_coef: Scheduled = Scheduled(schedule="constant", start=0.1)
    pgd_steps: Scheduled = Scheduled(schedule="constant", start=3)
    step_size: Annotated[Number, Field(gt=0, le=2)] = 0.4
    adversarial_ratio: Annotated[Number, Field(ge=0, le=1)] = 0.5
    max_updates: Budget | None = None

    metrics: ClassVar[dict[str, Metric]] = {
        "sa_ppo/current_epsilon": Metric("Attack radius", "How far the training attack may move each value."),
        "sa_ppo/kl_divergence": Metric("Robust KL", "How much the training attack changes the policy."),
    }

    @model_validator(mode="after")
    def _steps_are_counts(self) -> Self:
        ends = (self.pgd_steps.start, self.pgd_steps.end or 0)
        if any(count % 1 or count > MAX_ATTACK_STEPS for count in ends):
            raise ValueError(f"pgd_steps should be whole numbers, up to {MAX_ATTACK_STEPS:,}")
        return self

    @property
    def follows_run_length(self) -> bool:
        values = (self.epsilon, self.robust_kl_coef, self.pgd_steps)
        return self.max_updates is None and any(value.schedule != "constant" for value in values)

    def strength_in(self, config: Pipeline, round_in_phase: int) -> Strength:
        """A round is one update, and counts itself, so the last round trains at the final values."""
        draw = config.samples_a_draw
        length = horizon(self.max_updates, config.planned_rounds * draw, round_in_phase * draw, draw)
        epsilon, coefficient, steps = (
            value_after(value, round_in_phase, length) for value in (self.epsilon, self.robust_kl_coef, self.pgd_steps)
        )
        return Strength(epsilon, coefficient, round(steps))

    def attacked_of(self, rows: int) -> int:
        # Rounded first, since 0.29 * 100 is just under 29.
        return math.floor(round(self.adversarial_ratio * rows, 9))

    def conflicts(self, rows: int, unit: str) -> dict[tuple[str, ...], str]:
        """`rows` is the size of the smallest minibatch."""
        if self.adversarial_ratio and not self.attacked_of(rows):
            cause = f"it would attack none of a minibatch's {rows} {unit}. Raise it, or lower training.minibatches"
            return {("algorithm", "robustness", "adversarial_ratio"): cause}
        return {}


def _as_switch(value: Any) -> Any:
    return {} if value is True else None if value is False else value


OptionalRobustness = Annotated[Robustness | None, BeforeValidator(_as_switch)]
