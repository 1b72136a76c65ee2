"""How strong the training attack is at each point of a run. It has no state, so a resume cannot change it."""

import logging
import math
from typing import NamedTuple

from verigrad.config.robustness import Scheduled
from verigrad.config.schema import Pipeline

logger = logging.getLogger(__name__)

_LAST_RESORT = 10_000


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


def strength_in(config: Pipeline, round_in_phase: int) -> Strength:
    """A round is one update, and counts itself, so the last round trains at the final values."""
    rule, draw = config.robustness, config.samples_a_draw
    assert rule
    length = horizon(rule.max_updates, config.planned_rounds * draw, round_in_phase * draw, draw)
    epsilon, coefficient, steps = (
        value_after(value, round_in_phase, length) for value in (rule.epsilon, rule.robust_kl_coef, rule.pgd_steps)
    )
    return Strength(epsilon, coefficient, round(steps))
