"""What a comparison of control pipelines shows, gathered from its finished runs."""

import itertools
from collections.abc import Mapping, Sequence
from statistics import fmean

import numpy as np

from verigrad.control.scores import ATTACKS, CONDITIONS, by_condition
from verigrad.experiments.comparison.arms import ArmRun
from verigrad.experiments.comparison.finished_run import Results, mean_of, of_any_run
from verigrad.store.files import read_json
from verigrad.store.parquet import read_table
from verigrad.util.intervals import SIGNIFICANCE, Difference, between_arms, over_untrained

MEASURES = ("clean", "worst")
FIGURES = (*CONDITIONS, "worst", "robustness", "final_reward", "seconds", "peak_memory", "budget_used", "updates")
_CURVES = ("round", "budget_used", "validation_return", "validation_worst_return", "mean_reward", "entropy")


def gather_returns(by_arm: Mapping[str, Sequence[ArmRun]]) -> Results:
    untrained = {arm: np.array([_episodes(run, "baseline")["clean"] for run in runs]) for arm, runs in by_arm.items()}
    played = {arm: [_episodes(run, "final") for run in runs] for arm, runs in by_arm.items()}
    returns = {name: {arm: np.array([run[name] for run in runs]) for arm, runs in played.items()} for name in MEASURES}
    # The intervals are made for marks from 0 to 1, so returns are measured in their whole range.
    unit = float(np.ptp([each for side in (untrained, *returns.values()) for each in side.values()])) or 1.0

    def scaled(side: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        return {arm: values / unit for arm, values in side.items()}

    def described(difference: Difference) -> Results:
        return Difference(*(unit * value for value in difference)).described()

    gains = over_untrained(scaled(returns["clean"]), scaled(untrained))
    arms = {arm: {**_of_arm(runs), "gain": described(gains[arm])} for arm, runs in by_arm.items()}
    differences = [
        {
            "measure": name,
            "arm": arm,
            "against": other,
            "ratio": _ratio(arms[arm]["mean"][name], arms[other]["mean"][name]),
            **described(difference),
        }
        for name in MEASURES
        for (arm, other), difference in between_arms(scaled(returns[name]), SIGNIFICANCE / len(MEASURES)).items()
    ]
    final = read_json(next(itertools.chain(*by_arm.values())).folder.summary)["final"]
    return {"tasks": final["n"], "radius": final["radius"], "arms": arms, "differences": differences}


def _episodes(run: ArmRun, policy: str) -> dict[str, list[float]]:
    """By condition, in the hold-out's order. A run's worst attack is the one with the lowest mean."""
    rows = read_table(run.folder.baseline if policy == "baseline" else run.folder.trained, "evaluation").to_pylist()
    played = by_condition([row for row in rows if row["policy"] == policy])
    returns = {name: [row["reward"] for row in own] for name, own in played.items()}
    return returns | {"worst": min((returns[name] for name in ATTACKS), key=fmean)}


def _ratio(value: float, against: float) -> float | None:
    return value / against if min(value, against) > 0 else None


def _of_arm(runs: Sequence[ArmRun]) -> Results:
    config, each = runs[0].plan.config, list(map(_of_run, runs))
    return {
        "method": config.method,
        "is_given_answers": False,
        "mean": {name: mean_of(each, name) for name in ("untrained_return", *FIGURES)},
        "runs": each,
        "config": config.model_dump(mode="json", exclude={"seed"}),
    }


def _of_run(run: ArmRun) -> Results:
    summary = read_json(run.folder.summary)
    return {
        **of_any_run(run, {"final_reward": "mean_reward"}, ["updates"], _CURVES),
        "untrained_return": summary["baseline"]["returns"]["clean"],
        **summary["final"]["returns"],
        "worst": summary["final"]["worst_return"],
        **{name: summary["final"][name] for name in ("robustness", "by_radius")},
    }
