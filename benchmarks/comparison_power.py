"""How often a comparison declares a winner, in seeded simulations whose truth is known. It prints Markdown."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy.stats import norm

from verigrad.util.intervals import Difference, between_arms

TRIALS, TASKS = 400, 300
Differences = dict[tuple[str, str], Difference]


def simulate(
    rng: np.random.Generator,
    accuracies: Sequence[float],
    seeds: int,
    seed_spreads: Sequence[float],
    aptitude: float = 0.5,
    shared_spread: float = 0.0,
) -> dict[str, np.ndarray]:
    """Tasks differ in difficulty, each arm has its own strengths among them, and each run its own luck.

    `shared_spread` is for luck that all arms of a seed have alike.
    """
    difficulty, marks = rng.normal(size=TASKS), {}
    shared = shared_spread * rng.normal(size=(seeds, 1)) if shared_spread else 0
    scale = np.sqrt(1 + aptitude**2 + 0.5**2)
    for arm, (accuracy, spread) in enumerate(zip(accuracies, seed_spreads, strict=True)):
        ability = norm.ppf(np.clip(accuracy + shared + spread * rng.normal(size=(seeds, 1)), 0.01, 0.99))
        noise = difficulty + aptitude * rng.normal(size=TASKS) + 0.5 * rng.normal(size=(seeds, TASKS))
        marks[str(arm)] = (noise / scale < ability).astype(float)
    return marks


def share_of_trials(
    found: Callable[[Differences], bool],
    accuracies: Sequence[float],
    seeds: int,
    seed_spreads: Sequence[float],
    aptitude: float = 0.5,
    trials: int = TRIALS,
) -> float:
    rng = np.random.default_rng(0)
    runs = (simulate(rng, accuracies, seeds, seed_spreads, aptitude) for _ in range(trials))
    return float(np.mean([found(between_arms(marks)) for marks in runs]))


def has_a_winner(differences: Differences) -> bool:
    return any(each.direction for each in differences.values())


def second_beats_first(differences: Differences) -> bool:
    return differences["1", "0"].direction > 0


def main() -> None:
    print("| Arms | Seeds | Seeds differ by, points | A winner among equal arms | A gap of 10 points is found |")
    print("|---|---|---|---|---|")
    for arms, seeds in [(2, 3), (2, 5), (8, 3), (8, 10)]:
        for spread in (0.01, 0.03):
            wrongly = share_of_trials(has_a_winner, [0.6] * arms, seeds, [spread] * arms)
            rightly = share_of_trials(second_beats_first, [0.6, 0.7, *[0.6] * (arms - 2)], seeds, [spread] * arms)
            print(f"| {arms} | {seeds} | {100 * spread:g} | {wrongly:.1%} | {rightly:.0%} |")
    unsteady = share_of_trials(has_a_winner, [0.6] * 7, 3, [0.005] * 6 + [0.15], aptitude=0)
    print(f"| 7 | 3 | 0.5, but 15 in one arm | {unsteady:.1%} | |")


if __name__ == "__main__":
    main()
