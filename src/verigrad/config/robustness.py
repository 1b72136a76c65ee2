"""The `algorithm.robustness` section: training under attack."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from verigrad.config.values import Budget, NotNegative, Number, Section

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


class Robustness(Section):
    epsilon: Scheduled = Scheduled(schedule="constant", start=0.075)
    robust_kl_coef: Scheduled = Scheduled(schedule="constant", start=0.1)
    pgd_steps: Scheduled = Scheduled(schedule="constant", start=3)
    step_size: Annotated[Number, Field(gt=0, le=2)] = 0.4
    adversarial_ratio: Annotated[Number, Field(ge=0, le=1)] = 0.5
    max_updates: Budget | None = None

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
