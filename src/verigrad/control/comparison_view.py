"""A comparison of control pipelines: its figures, rows, paragraphs and plots."""

from collections.abc import Iterator
from statistics import fmean
from typing import ClassVar

import numpy as np

from verigrad.control.scores import ATTACKS, by_condition, is_unshaken
from verigrad.control.view import LABELS, amount, ratio, with_interval
from verigrad.report.comparison_view import ByArm, ComparisonView, FinishedRun, gain_verdict, who_wins
from verigrad.report.plots import Band, draw_arms, draw_bands, finish
from verigrad.report.view import ComparisonPlot, Results, Rows, Summary, escape, table
from verigrad.store.files import read_json
from verigrad.util.intervals import SIGNIFICANCE, Difference, Marks, between_arms, over_untrained

_MEASURES = {"clean": "Clean", "worst": "Worst attacked"}
_RETURNS = LABELS | _MEASURES


class ControlComparisonView(ComparisonView):
    scores = ("untrained_return", *_RETURNS, "robustness")
    final_means: ClassVar = {"final_reward": "mean_reward"}
    totals = ("updates",)
    curves = ("round", "budget_used", "validation_return", "validation_worst_return", "mean_reward", "entropy")
    costs: ClassVar = {
        "Final training return": ("final_reward", ",.1f", 1),
        "Time, s": ("seconds", ",.0f", 1),
        "Peak memory, MiB": ("peak_memory", ",.0f", 2**20),
        "Steps": ("budget_used", ",.0f", 1),
        "Updates": ("updates", ",.0f", 1),
    }

    def gather(self, name: str, by_arm: ByArm) -> Results:
        untrained = _returns_by_arm(by_arm, "baseline")["clean"]
        trained = _returns_by_arm(by_arm, "final")
        # The intervals are made for marks from 0 to 1, so returns are measured in their whole range.
        unit = float(np.ptp([each for side in (untrained, *trained.values()) for each in side.values()])) or 1.0

        def scaled(side: Marks) -> Marks:
            return {arm: values / unit for arm, values in side.items()}

        def described(difference: Difference) -> Results:
            return Difference(*(unit * value for value in difference)).described()

        gains = over_untrained(scaled(trained["clean"]), scaled(untrained))
        arms = {arm: self.describe_arm(runs, described(gains[arm])) for arm, runs in by_arm.items()}
        differences = []
        for measure, returns in trained.items():
            for (arm, other), found in between_arms(scaled(returns), SIGNIFICANCE / len(trained)).items():
                own, against = (arms[each]["mean"][measure] for each in (arm, other))
                times = own / against if min(own, against) > 0 else None
                differences.append(
                    {"measure": measure, "arm": arm, "against": other, "ratio": times} | described(found)
                )
        final = read_json(next(iter(by_arm.values()))[0].folder.summary)["final"]
        return {"tasks": final["n"], "radius": final["radius"], "arms": arms, "differences": differences}

    def run_scores(self, summary: Summary) -> Results:
        return {
            "untrained_return": summary["baseline"]["returns"]["clean"],
            **summary["final"]["returns"],
            "worst": summary["final"]["worst_return"],
            **{name: summary["final"][name] for name in ("robustness", "by_radius")},
        }

    def conclusion(self, results: Results) -> str:
        verdicts = {
            name: who_wins([each for each in results["differences"] if each["measure"] == name]) for name in _MEASURES
        }
        if len(set(verdicts.values())) == 1:
            return f"{verdicts['clean']} That holds both clean and under the worst attack."
        return f"With no attack: {verdicts['clean']} Under the worst attack: {verdicts['worst']}"

    def score_rows(self, results: Results) -> Rows:
        return [
            {
                "Arm": name,
                **_returns(arm["mean"]),
                "Clean gain": with_interval(arm["gain"]["difference"], arm["gain"]["interval"], "+"),
                "Verdict": gain_verdict(arm["gain"]),
            }
            for name, arm in results["arms"].items()
        ]

    def difference_cells(self, difference: Results) -> dict[str, str]:
        return {
            "Return": _MEASURES[difference["measure"]],
            "Arm": difference["arm"],
            "Against": difference["against"],
            "Difference": with_interval(difference["difference"], difference["interval"], "+"),
            "Ratio": ratio(difference["ratio"]),
        }

    def remarks(self, results: Results) -> Iterator[str]:
        if all(is_unshaken(arm["mean"]) for arm in results["arms"].values()):
            yield "No attack of this radius hurts any arm, so this comparison cannot show which is more robust."

    def paragraphs(self, results: Results) -> list[str]:
        arms = results["arms"]
        seeds = ", ".join(map(str, results["seeds"]))
        environment = next(iter(arms.values()))["config"]["environment"]["name"]
        by_seed = [
            {"Arm": name, "Seed": str(run["seed"]), **_returns(run)} for name in arms for run in arms[name]["runs"]
        ]
        return [
            f"`verigrad compare {results['comparison']}` trained in {escape(environment)} with seeds {seeds}, "
            f"each run for {results['samples']:,} steps. Every run's last policy then played the same "
            f"{results['tasks']:,} hold-out episodes clean, and under each attack at a radius of "
            f"{results['radius']:g}.",
            "## Hold-out returns",
            table(self.score_rows(results)),
            "Figures are means over the seeds. A run's worst attack is the one that leaves it the lowest mean return. "
            "A stronger attack than these three may leave less.",
            table(by_seed),
            *self.differences_section(results, "These cover the choice of episodes and of seeds"),
            *self.cost_section(results),
            "The training return is of sampled actions, over the last quarter of the rounds. Time is that of the "
            "rounds, with validation, on whichever machine made each run.",
        ]

    def plots(self, results: Results) -> list[ComparisonPlot]:
        by_radius = draw_bands(results, _worst_by_radius, "radius")
        return [
            finish(by_radius, "return_by_radius", "Worst attacked hold-out return against radius"),
            draw_arms(results, "return", "validation_return", "Validation return"),
            draw_arms(results, "return", "validation_return", "Validation return", "time"),
            draw_arms(results, "attacked_return", "validation_worst_return", "Worst attacked validation return"),
            draw_arms(results, "reward", "mean_reward", "Training reward"),
            draw_arms(results, "entropy", "entropy", "Entropy"),
        ]


def _returns_by_arm(by_arm: ByArm, policy: str) -> dict[str, Marks]:
    played = {arm: [_episodes(run, policy) for run in runs] for arm, runs in by_arm.items()}
    return {name: {arm: np.array([run[name] for run in runs]) for arm, runs in played.items()} for name in _MEASURES}


def _episodes(run: FinishedRun, policy: str) -> dict[str, list[float]]:
    """Each condition's returns, in the hold-out's order. The worst attack is the one with the lowest mean."""
    played = by_condition(run.holdout_answers(policy))
    returns = {name: [row["reward"] for row in own] for name, own in played.items()}
    return returns | {"worst": min((returns[name] for name in ATTACKS), key=fmean)}


def _returns(figures: Results) -> dict[str, str]:
    return {label: amount(figures[key]) for key, label in _RETURNS.items()}


def _worst_by_radius(runs: list[Results]) -> Band:
    worst = [[min(map(point.get, ATTACKS)) for point in run["by_radius"]] for run in runs]
    return np.array([point["radius"] for point in runs[0]["by_radius"]]), np.array(worst)
