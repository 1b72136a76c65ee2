"""How often the gate promotes and refuses, in simulated lines whose true accuracies are known.

A task has a difficulty, and each policy has its own luck on it. A candidate keeps most of the luck of the policy that
it trained from, as a trained model keeps most of its answers. The test tasks are those of a file that grows, and are
reused every night. The decisions are made by verigrad's own rules.
"""

import argparse
from collections.abc import Callable, Iterator
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtri

from verigrad.config.text_settings import Promotion
from verigrad.experiments.continual.gate import Outcome, against_records, decide, next_holders, next_start
from verigrad.text.evaluation.scores import Tally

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
    # In each category's true accuracy: the candidate over the incumbent, and the incumbent afterwards over the first.
    gains: np.ndarray
    in_service: np.ndarray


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

    def tallies(self, before: Policy, after: Policy, tasks: np.ndarray) -> dict[str, Tally]:
        """By category."""
        old, new, categories = self.marks(before)[tasks], self.marks(after)[tasks], self.categories[tasks]
        return {str(each): _tally(old[categories == each], new[categories == each]) for each in np.unique(categories)}

    def overall(self, before: Policy, after: Policy, tasks: np.ndarray) -> Tally:
        return _tally(self.marks(before)[tasks], self.marks(after)[tasks])


def _tally(old: np.ndarray, new: np.ndarray) -> Tally:
    return Tally(len(old), int(old.sum()), int((new & ~old).sum()), int((old & ~new).sum()))


def play_line(
    seed: int,
    nights: int,
    likeness: float,
    gain: Callable[[int, np.ndarray], np.ndarray | float] = lambda night, so_far: 0.0,
    *,
    categories: int = 2,
    first_tasks: int = FIRST_TASKS,
    growth: int = TASKS_A_NIGHT,
    goes_on: bool = True,
    tries: int = 1,
) -> Iterator[Night]:
    """`gain` is a night's, given what its starting point has gained so far.

    With `tries`, the candidate is the best of so many checkpoints on the test tasks, which verigrad never does.
    """
    world = World(seed, first_tasks + growth * nights, categories)
    policies, incumbent, start, outcome = [world.first], 0, 0, ""
    losses: list[str] = []
    holders: dict[str, int] = {}
    for night in range(nights):
        tasks = world.rng.permutation(first_tasks + growth * night)
        sample = tasks[: DEFAULTS.size]
        gains = gain(night, policies[start].accuracies - ACCURACY)
        checkpoints = [world.trained(policies[start], gains, likeness) for _ in range(tries)]
        candidate = max(checkpoints, key=lambda each: world.marks(each)[sample].sum())
        policies.append(candidate)

        old = policies[incumbent]
        test, changes = world.overall(old, candidate, sample), world.tallies(old, candidate, tasks)
        by_holder = {holder: world.tallies(policies[holder], candidate, tasks) for holder in set(holders.values())}
        records = {name: by_holder[holder][name] for name, holder in holders.items()}
        guarded = {"all": test, **changes, **against_records(changes, records)}
        decision = decide(test, guarded, DEFAULTS.significance, losses)

        was_refused, outcome = outcome == "refused", decision.outcome
        losses += decision.losses
        if outcome == "promoted":
            holders, losses, incumbent = next_holders(changes, records, holders, incumbent), [], night + 1
        start = next_start(outcome, night + 1, start, incumbent, was_refused=was_refused) if goes_on else incumbent
        yield Night(outcome, candidate.accuracies - old.accuracies, policies[incumbent].accuracies - ACCURACY)


def false_promotions(lines: int, nights: int, likeness: float, **options: Any) -> np.ndarray:
    """By line and night, whether the candidate was promoted. It is NaN where the candidate was truly better."""
    played = (play_line(seed, nights, likeness, **options) for seed in range(lines))
    return np.array([[np.nan if n.gains.mean() > 0 else n.outcome == "promoted" for n in line] for line in played])


def fixed_file(categories: int, tasks_each: int = 50) -> dict[str, Any]:
    return {"categories": categories, "first_tasks": categories * tasks_each, "growth": 0}


def refusals(trials: int, likeness: float, categories: int, loss: float) -> float:
    """In one night, the first category loses `loss`, the last gains 29 points, and any others stay."""
    gains = np.zeros(categories)
    gains[0], gains[-1] = -loss, 0.29
    played = (play_line(seed, 1, likeness, lambda *_: gains, **fixed_file(categories)) for seed in range(trials))
    return fmean(night.outcome == "refused" for (night,) in played)


def in_service(lines: int, nights: int, likeness: float, gain: Callable[..., Any], **options: Any) -> np.ndarray:
    """By line and category, what the last incumbent has truly gained."""
    return np.array([list(play_line(seed, nights, likeness, gain, **options))[-1].in_service for seed in range(lines)])


def harmed_lines(lines: int, likeness: float, *, sudden: bool) -> float:
    """The share that serve a loss of 20 points after 30 nights, where one category of five falls as the others rise.

    Either every candidate has the whole loss, or each night adds 2 points to it.
    """
    signs = np.array([-1, 1, 1, 1, 1])
    gain = (lambda night, so_far: 0.2 * signs - so_far) if sudden else (lambda *_: 0.02 * signs)
    return float((in_service(lines, 30, likeness, gain, **fixed_file(5))[:, 0] < -0.199).mean())


def changed_answers(likeness: float) -> float:
    world = World(0, 100_000, 1)
    return float((world.marks(world.first) != world.marks(world.trained(world.first, 0, likeness))).mean())


def promoted_gain(lines: int, likeness: float, **options: Any) -> float:
    """The true gain that is in service after 20 nights, where each night's training adds one point."""
    return float(in_service(lines, 20, likeness, lambda *_: 0.01, **options).mean())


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
        "after 20 nights of real gains": {"likeness": 0.9, "gain": lambda night, so_far: 0.01 * (night < 20)},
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

    print("Lines that serve a loss of 20 points after 30 nights: every candidate has it, or it grows by 2 a night")
    for likeness in likenesses:
        shares = ", ".join(f"{harmed_lines(lines, likeness, sudden=sudden):.0%}" for sudden in (True, False))
        print(f"  {changed_answers(likeness):.0%} of answers change by chance: {shares}")

    print("Points in service after 20 nights that each add 1: the growing file, the same if every night started from")
    print("the incumbent, 10 categories of 50 test tasks, and 30 of 20")
    for likeness in likenesses:
        kinds: list[dict[str, Any]] = [{}, {"goes_on": False}, fixed_file(10), fixed_file(30, 20)]
        points = ", ".join(f"{100 * promoted_gain(lines // 5, likeness, **options):.1f}" for options in kinds)
        print(f"  {changed_answers(likeness):.0%} of answers change by chance: {points}")


if __name__ == "__main__":
    main()
