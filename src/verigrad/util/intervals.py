"""Confidence intervals: of a share, and of the differences between a comparison's arms.

The latter cover both the choice of tasks and the choice of seeds, and hold for all differences at once. An arm's
marks are [seeds, tasks], with 1 for a right answer. docs/comparing.md derives the interval.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy

SIGNIFICANCE = 0.05
Marks = Mapping[str, np.ndarray]


def share_with_interval(marks: Sequence[bool]) -> dict[str, Any]:
    """The share of marks that are true, with its 95% Wilson interval."""
    if not marks:
        return {"accuracy": None, "n": 0, "interval": None}
    # Through the package, which imports its statistics only now: a round has no need of them.
    test = scipy.stats.binomtest(sum(marks), len(marks))
    low, high = test.proportion_ci(method="wilson")
    return {"accuracy": float(test.statistic), "n": len(marks), "interval": [float(low), float(high)]}


class Difference(NamedTuple):
    mean: float
    low: float
    high: float

    @property
    def direction(self) -> int:
        return (self.low > 0) - (self.high < 0)

    def described(self) -> dict[str, Any]:
        return {"difference": self.mean, "interval": [self.low, self.high], "direction": self.direction}


def between_arms(marks: Marks, significance: float = SIGNIFICANCE) -> dict[tuple[str, str], Difference]:
    """Each arm less each one before it, paired by task and by seed."""
    changes = {(later, earlier): marks[later] - marks[earlier] for earlier, later in itertools.combinations(marks, 2)}
    return _intervals(changes, len(marks) - 1, significance)


def over_untrained(marks: Marks, untrained: Marks) -> dict[str, Difference]:
    changes = {arm: marks[arm] - untrained[arm] for arm in marks}
    return _intervals(changes, independent=_independent_arms(np.array([each.mean(1) for each in changes.values()])))


def _independent_arms(means: np.ndarray) -> float:
    """From [arms, seeds], by Satterthwaite's rule. Arms that share all of a seed's luck count as one."""
    arms, shared = len(means), means.mean(0).var(ddof=1)
    total = means.var(1, ddof=1).mean()
    return float(total**2 / (shared**2 + (total - shared) ** 2 / (arms - 1))) if arms > 1 and total else arms


def _intervals(
    changes: Mapping[Any, np.ndarray], independent: float, significance: float = SIGNIFICANCE
) -> dict[Any, Difference]:
    """A few seeds say little about one difference's spread, so all of them are pooled, as a floor."""
    seeds, tasks = next(iter(changes.values())).shape
    spreads = {key: float(change.mean(1).var(ddof=1)) for key, change in changes.items()}
    pooled, tail = float(np.mean(list(spreads.values()))), significance / 2 / len(changes)
    for_tasks = scipy.stats.t.isf(tail, tasks - 1)
    found = {}
    for key, change in changes.items():
        mean = float(change.mean())
        residual = change - change.mean(0) - change.mean(1, keepdims=True) + mean
        noise = (residual**2).sum() / ((seeds - 1) * (tasks - 1)) / (seeds * tasks)
        # A difference that is less steady than the others can borrow less from them.
        spread = max(pooled, spreads[key])
        for_seeds = scipy.stats.t.isf(tail, (seeds - 1) * max(1, independent * pooled / spread if spread else 0))
        # Seeds may agree by luck, but their means cannot be steadier than the answers that they are means of.
        by_seed = max(for_seeds**2 * spread / seeds, for_tasks**2 * noise)
        # One task's worth is added, or a handful of changed answers would pass for a clear difference.
        by_task = for_tasks**2 * (max(change.mean(0).var(ddof=1) / tasks - noise, 0) + 1 / tasks**2)
        margin = math.sqrt(by_seed + by_task)
        found[key] = Difference(mean, max(-1.0, mean - margin), min(1.0, mean + margin))
    return found
