"""How often the gate promotes and refuses, in simulated lines whose true accuracies are known.

A task has a difficulty, and each policy has its own luck on it. A candidate keeps most of the luck of the policy that
it trained from, as a trained model keeps most of its answers. The test tasks are those of a file that grows, and are
reused every night. The decisions are made by verigrad's own rules.
"""

import argparse
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtri

from verigrad.config.schema import Promotion
from verigrad.continual.gate import Outcome, decide, next_start
from verigrad.evaluation.regressions import Tally

# The validation share of 500 rows, and of 50 more a night.
FIRST_TASKS, TASKS_A_NIGHT = 62, 6
ACCURACY = 0.7
# The share of the variance in whether an answer is right that comes from its task alone.
DIFFICULTY = 0.3
DEFAULTS = Promotion()


class Policy(NamedTuple):
    # True accuracies by category, and luck by task.
    accuracies: np.ndarray
    luck: np.ndarray


class Night(NamedTuple):
    outcome: Outcome
    # In true accuracy, over the incumbent.
    gain: float


class World:
    def __init__(self, seed: int, tasks: int, categories: int) -> None:
        self.rng = np.random.default_rng(seed)
        self.difficulty = self.rng.standard_normal(tasks)
        self.categories = np.arange(tasks) % categories
        self.first = Policy(np.full(categories, ACCURACY), self.rng.standard_normal(tasks))

    def trained(self, start: Policy, gains: np.ndarray | float, likeness: float) -> Policy:
        """`likeness` is the correlation of the two policies' luck."""
        luck = likeness * start.luck + (1 - likeness**2) ** 0.5 * self.rng.standard_normal(len(start.luck))
        return Policy(np.clip(start.accuracies + gains, 0.01, 0.99), luck)

    def marks(self, policy: Policy) -> np.ndarray:
        hardness = DIFFICULTY**0.5 * self.difficulty + (1 - DIFFICULTY) ** 0.5 * policy.luck
        return np.asarray(hardness < ndtri(policy.accuracies)[self.categories])

    def outcome(self, incumbent: Policy, candidate: Policy, tasks: np.ndarray) -> Outcome:
        old, new, categories = self.marks(incumbent)[tasks], self.marks(candidate)[tasks], self.categories[tasks]
        test = _tally(old, new)
        groups = {str(each): _tally(old[categories == each], new[categories == each]) for each in np.unique(categories)}
        return decide(test, {"all": test} | (groups if len(groups) > 1 else {}), DEFAULTS.significance).outcome


def _tally(old: np.ndarray, new: np.ndarray) -> Tally:
    return Tally(len(old), int(old.sum()), int((new & ~old).sum()), int((old & ~new).sum()))


def play_line(
    seed: int,
    nights: int,
    likeness: float,
    gain: Callable[[int], float] = lambda night: 0.0,
    *,
    growth: int = TASKS_A_NIGHT,
    goes_on: bool = True,
    tries: int = 1,
) -> Iterator[Night]:
    """With `tries`, the candidate is the best of so many checkpoints on the test tasks, which verigrad never does."""
    world = World(seed, FIRST_TASKS + growth * nights, categories=2)
    policies, incumbent, start, outcome = [world.first], 0, 0, ""
    for night in range(nights):
        tasks = world.rng.permutation(FIRST_TASKS + growth * night)[: DEFAULTS.size]
        checkpoints = [world.trained(policies[start], gain(night), likeness) for _ in range(tries)]
        candidate = max(checkpoints, key=lambda each: world.marks(each)[tasks].sum())
        policies.append(candidate)
        was_refused, outcome = outcome == "refused", world.outcome(policies[incumbent], candidate, tasks)
        yield Night(outcome, float((candidate.accuracies - policies[incumbent].accuracies).mean()))
        incumbent = night + 1 if outcome == "promoted" else incumbent
        start = next_start(outcome, night + 1, start, incumbent, was_refused=was_refused) if goes_on else incumbent


def false_promotions(lines: int, nights: int, likeness: float, **options: Any) -> np.ndarray:
    """By line and night, whether the candidate was promoted. It is NaN where the candidate was truly better."""
    played = (play_line(seed, nights, likeness, **options) for seed in range(lines))
    return np.array([[np.nan if each.gain > 0 else each.outcome == "promoted" for each in line] for line in played])


def refusals(trials: int, likeness: float, categories: int, loss: float) -> float:
    """The first category loses `loss`, the last gains 29 points, any others stay, and each has 50 test tasks."""
    gains, refused = np.zeros(categories), 0
    gains[0], gains[-1] = -loss, 0.29
    for seed in range(trials):
        world = World(seed, 50 * categories, categories)
        candidate = world.trained(world.first, gains, likeness)
        refused += world.outcome(world.first, candidate, np.arange(50 * categories)) == "refused"
    return refused / trials


def changed_answers(likeness: float) -> float:
    world = World(0, 100_000, 1)
    return float((world.marks(world.first) != world.marks(world.trained(world.first, 0, likeness))).mean())


def promoted_gain(lines: int, nights: int, **options: Any) -> float:
    """The true gain that is in service after so many nights, where each night's training adds one point."""
    played = (play_line(seed, nights, 0.9, lambda night: 0.01, **options) for seed in range(lines))
    return sum(each.gain for line in played for each in line if each.outcome == "promoted") / lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lines", type=int, default=500)
    lines = parser.parse_args().lines
    likenesses = (0.98, 0.9, 0.5, 0.0)

    print(
        "Candidates that are no better, and are promoted: nights 1 to 100, nights 101 to 150, and the worst ten nights"
    )
    cases: dict[str, dict[str, Any]] = {
        f"{changed_answers(each):.0%} of answers change a night": {"likeness": each} for each in likenesses
    } | {
        "the test tasks never grow": {"likeness": 0.9, "growth": 0},
        "after 20 nights of real gains": {"likeness": 0.9, "gain": lambda night: 0.01 * (night < 20)},
        "control: best of 5 checkpoints on the test tasks": {"likeness": 0.9, "tries": 5},
    }
    for name, options in cases.items():
        false = false_promotions(lines, 150, **options)
        stretches = [false[:, start : start + 10] for start in range(0, 150, 10)]
        worst = max(np.nanmean(each) for each in stretches if np.isfinite(each).sum() >= lines)
        print(f"  {name}: {np.nanmean(false[:, :100]):.2%}, {np.nanmean(false[:, 100:]):.2%}, {worst:.2%}")

    print("Refused: a loss of 20 points in 1 of 2 categories; no loss in 2, 5 and 10 categories")
    for likeness in likenesses:
        settings = ((2, 0.2), (2, 0), (5, 0), (10, 0))
        shares = ", ".join(f"{refusals(10 * lines, likeness, *case):.1%}" for case in settings)
        print(f"  {changed_answers(likeness):.0%} of answers change by chance: {shares}")

    print("Points in service after 20 nights that each add 1 point")
    print(f"  going on from an undecided candidate: {100 * promoted_gain(lines, 20):.1f}")
    print(f"  always starting from the incumbent: {100 * promoted_gain(lines, 20, goes_on=False):.1f}")


if __name__ == "__main__":
    main()
