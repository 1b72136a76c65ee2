"""A comparison of control pipelines, as rows and paragraphs."""

from collections.abc import Iterator

from verigrad.control.diagnosis import is_unshaken
from verigrad.control.view import LABELS, amount, ratio, with_interval
from verigrad.experiments.comparison.compared import (
    NOT_EQUAL,
    Rows,
    confidence,
    cost_rows,
    gain_verdict,
    verdict,
    who_wins,
)
from verigrad.experiments.comparison.finished_run import Results
from verigrad.experiments.comparison.returns import FIGURES
from verigrad.report.markdown import escape, table

COLUMNS = ("untrained_return", *FIGURES)
_MEASURES = {"clean": "Clean", "worst": "Worst attacked"}
_RETURNS = LABELS | _MEASURES
_COSTS = {
    "Final training return": ("final_reward", ",.1f", 1),
    "Time, s": ("seconds", ",.0f", 1),
    "Peak memory, MiB": ("peak_memory", ",.0f", 2**20),
    "Steps": ("budget_used", ",.0f", 1),
    "Updates": ("updates", ",.0f", 1),
}


def conclusion(results: Results) -> str:
    verdicts = {
        name: who_wins([each for each in results["differences"] if each["measure"] == name]) for name in _MEASURES
    }
    if len(set(verdicts.values())) == 1:
        return f"{verdicts['clean']} That holds both clean and under the worst attack."
    return f"With no attack: {verdicts['clean']} Under the worst attack: {verdicts['worst']}"


def score_rows(results: Results) -> Rows:
    return [
        {
            "Arm": name,
            **_returns(arm["mean"]),
            "Clean gain": with_interval(arm["gain"]["difference"], arm["gain"]["interval"], "+"),
            "Verdict": gain_verdict(arm["gain"]),
        }
        for name, arm in results["arms"].items()
    ]


def _returns(figures: Results) -> dict[str, str]:
    return {label: amount(figures[key]) for key, label in _RETURNS.items()}


def difference_rows(results: Results) -> Rows:
    return [
        {
            "Return": _MEASURES[each["measure"]],
            "Arm": each["arm"],
            "Against": each["against"],
            "Difference": with_interval(each["difference"], each["interval"], "+"),
            "Ratio": ratio(each["ratio"]),
            "Verdict": verdict(each),
        }
        for each in results["differences"]
    ]


def own_remarks(results: Results) -> Iterator[str]:
    if all(is_unshaken(arm["mean"]) for arm in results["arms"].values()):
        yield "No attack of this radius hurts any arm, so this comparison cannot show which is more robust."


def paragraphs(results: Results) -> list[str]:
    arms, seeds = results["arms"], ", ".join(map(str, results["seeds"]))
    environment = next(iter(arms.values()))["config"]["environment"]["name"]
    by_seed = [{"Arm": name, "Seed": str(run["seed"]), **_returns(run)} for name in arms for run in arms[name]["runs"]]
    return [
        f"`verigrad compare {results['comparison']}` trained in {escape(environment)} with seeds {seeds}, each run for "
        f"{results['samples']:,} steps. Every run's last policy then played the same {results['tasks']:,} hold-out "
        f"episodes clean, and under each attack at a radius of {results['radius']:g}.",
        "## Hold-out returns",
        table(score_rows(results)),
        "Figures are means over the seeds. A run's worst attack is the one that leaves it the lowest mean return. "
        "A stronger attack than these three may leave less.",
        table(by_seed),
        "## Differences",
        table(difference_rows(results)),
        f"These cover the choice of episodes and of seeds, and {confidence(len(results['differences']))}. {NOT_EQUAL}",
        "## Training and its cost",
        table(cost_rows(results, _COSTS)),
        "The training return is of sampled actions, over the last quarter of the rounds. Time is that of the rounds, "
        "with validation, on whichever machine made each run.",
    ]
