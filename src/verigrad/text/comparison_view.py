"""A comparison of text pipelines: its figures, rows, paragraphs and plots."""

import itertools
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import ClassVar

import numpy as np

from verigrad.report.comparison_view import ByArm, ComparisonView, FinishedRun, confidence, gain_verdict, who_wins
from verigrad.report.plots import ARM_COLOURS, as_percent, draw_arms, finish, new_axes
from verigrad.report.view import ComparisonPlot, Results, Rows, Summary, escape, percent, table
from verigrad.store.files import read_json
from verigrad.store.parquet import read_table
from verigrad.text.evaluation.scores import by_perturbation, greedy_rows
from verigrad.text.settings import TextPipeline
from verigrad.text.view import PERTURBATIONS, gain_cell
from verigrad.util.errors import RunError
from verigrad.util.intervals import SIGNIFICANCE, Marks, between_arms, over_untrained
from verigrad.util.rows import mean_of

_SCORES = ("accuracy", "avg_at_k", "pass_at_k", "cons_at_k", "cut_off")


class TextComparisonView(ComparisonView):
    scores = ("untrained_accuracy", *_SCORES)
    final_means: ClassVar = {"final_reward": "mean_reward", "final_loss": "loss", "final_length": "mean_length"}
    totals = ("samples", "completion_tokens", "updates")
    curves = ("round", "budget_used", "validation_accuracy", "mean_reward", "mean_length", "entropy", "cut_off")
    costs: ClassVar = {
        "Final reward": ("final_reward", ".2f", 1),
        "Final loss": ("final_loss", ".3f", 1),
        "Final length": ("final_length", ".1f", 1),
        "Time, s": ("seconds", ",.0f", 1),
        "Peak memory, MiB": ("peak_memory", ",.0f", 2**20),
        "Samples": ("samples", ",.0f", 1),
        "Tokens": ("completion_tokens", ",.0f", 1),
        "Updates": ("updates", ",.0f", 1),
    }

    def __init__(self, config: TextPipeline) -> None:
        """`config` is any arm's, since all are scored alike."""
        self.config = config

    def gather(self, name: str, by_arm: ByArm) -> Results:
        tasks, untrained, trained = _shared_marks(by_arm)
        if tasks < 2:
            raise RunError(
                f"{name}: fewer than two hold-out tasks were scored in every run, so nothing can be compared."
            )
        gains = over_untrained(trained, untrained)
        perturbations = self.config.perturbations
        perturbed = {each: _perturbed_scores(by_arm, each, len(perturbations)) for each in perturbations}
        return {
            "tasks": tasks,
            "k": self.config.evaluation.k,
            "arms": {arm: self.describe_arm(runs, gains[arm].described()) for arm, runs in by_arm.items()},
            "differences": _differences(trained, SIGNIFICANCE),
            "perturbations": {each: found for each, found in perturbed.items() if found},
        }

    def run_scores(self, summary: Summary) -> Results:
        return {
            "untrained_accuracy": summary["baseline"]["accuracy"],
            **{name: summary["final"][name] for name in _SCORES},
            "by_family": {family: scores["accuracy"] for family, scores in summary["final"]["by_family"].items()},
        }

    def score_cell(self, score: float) -> str:
        return percent(score)

    def further_scores(self, results: Results, arm: str) -> dict[str, list[float]]:
        return {f"accuracy_{name}": found["arms"][arm]["by_seed"] for name, found in results["perturbations"].items()}

    def conclusion(self, results: Results) -> str:
        perturbed = [
            f"{PERTURBATIONS[name]}: {who_wins(found['differences'])}"
            for name, found in results["perturbations"].items()
            if any(each["direction"] for each in found["differences"])
        ]
        return " ".join([who_wins(results["differences"]), *perturbed])

    def score_rows(self, results: Results) -> Rows:
        # Of one sample, the three are the same.
        kinds = ("avg", "pass", "cons") if results["k"] > 1 else ("avg",)
        return [
            {
                "Arm": name,
                "Untrained": percent(arm["mean"]["untrained_accuracy"]),
                "Accuracy": percent(arm["mean"]["accuracy"]),
                "By seed, %": ", ".join(f"{100 * run['accuracy']:.1f}" for run in arm["runs"]),
                "Gain, points": gain_cell(arm["gain"]),
                "Verdict": gain_verdict(arm["gain"]),
                **{f"{kind}@{results['k']}": percent(arm["mean"][f"{kind}_at_k"]) for kind in kinds},
            }
            for name, arm in results["arms"].items()
        ]

    def difference_cells(self, difference: Results) -> dict[str, str]:
        return {"Arm": difference["arm"], "Against": difference["against"], "Difference, points": gain_cell(difference)}

    def remarks(self, results: Results) -> Iterator[str]:
        if len({arm["mean"]["untrained_accuracy"] for arm in results["arms"].values()}) > 1:
            yield "The arms score differently before training, so their differences are not those of training alone."
        for name, arm in results["arms"].items():
            if arm["is_given_answers"]:
                cost = "Each of those tasks counts against the budget as a sampled group would."
                yield f"{name} is given answers. {cost}"

    def paragraphs(self, results: Results) -> list[str]:
        name, seeds = results["comparison"], results["seeds"]
        families = _family_rows(results)
        models = ", ".join(dict.fromkeys(arm["config"]["model"]["name"] for arm in results["arms"].values()))
        return [
            f"`verigrad compare {name}` trained {escape(models)} with seeds {', '.join(map(str, seeds))}, each run "
            f"on a budget of {results['samples']:,} samples. Every run's last policy then answered the same "
            f"{results['tasks']:,} hold-out tasks. Figures are means over the seeds.",
            "## Hold-out scores",
            table(self.score_rows(results)),
            "Accuracy is that of the greedy answer. The intervals are paired by task, cover the choice of tasks and of "
            f"seeds, and are widened so that {confidence(len(results['arms']))}.",
            *(["## Accuracy by family", table(families)] if len(families[0]) > 2 else []),
            *self.differences_section(results, "These are paired by task and seed"),
            *(self._perturbed_paragraphs(results) if results["perturbations"] else []),
            *self.cost_section(results),
            "Final figures are means over the last quarter of the rounds. Each algorithm has its own loss, so losses "
            "do not compare. Time is that of the rounds, with validation. The first runs' peak memory includes "
            "scoring the untrained model, whose scores the others reuse. Samples and tokens count discarded "
            "answers too.",
        ]

    def _perturbed_paragraphs(self, results: Results) -> list[str]:
        scores, differences = [], []
        for name, found in results["perturbations"].items():
            label = {"Change": f"{PERTURBATIONS[name]}, {found['tasks']:,} tasks"}
            differences += [label | row for row in self.difference_rows(found)]
            scores += [
                {
                    **label,
                    "Arm": arm,
                    "Untrained": percent(own["untrained"]),
                    "Accuracy": percent(fmean(own["by_seed"])),
                    "By seed, %": ", ".join(f"{100 * share:.1f}" for share in own["by_seed"]),
                    "Same tasks, unchanged": percent(own["unchanged"]),
                }
                for arm, own in found["arms"].items()
            ]
        note = f"These are a set apart from those on the hold-out as it is, and {confidence(len(differences))}."
        if "embedding" in results["perturbations"]:
            radius = next(iter(results["arms"].values()))["config"]["evaluation"]["epsilon"]
            note += f" The attack's radius is {radius:g} of the embeddings' root mean square."
        return ["## Reworded and attacked", table(scores), table(differences), note]

    def plots(self, results: Results) -> list[ComparisonPlot]:
        return [
            _draw_gains(results),
            *([_draw_perturbed(results)] if results["perturbations"] else []),
            draw_arms(results, "accuracy", "validation_accuracy", "Validation accuracy", is_share=True),
            draw_arms(results, "accuracy", "validation_accuracy", "Validation accuracy", "time", is_share=True),
            draw_arms(results, "reward", "mean_reward", "Training reward"),
            draw_arms(results, "length", "mean_length", "Tokens in an answer"),
            draw_arms(results, "entropy", "entropy", "Entropy"),
        ]


def _perturbed_scores(by_arm: ByArm, name: str, among: int) -> Results | None:
    tasks, untrained, trained = _shared_marks(by_arm, name)
    if tasks < 2:
        return None
    scores = {}
    for arm, own in trained.items():
        clean = [read_json(run.folder.summary)["perturbations"][name]["final_clean"] for run in by_arm[arm]]
        scores[arm] = {
            "untrained": untrained[arm].mean(),
            "by_seed": own.mean(1).tolist(),
            "unchanged": mean_of(clean, "accuracy"),
        }
    return {"tasks": tasks, "arms": scores, "differences": _differences(trained, SIGNIFICANCE / among)}


def _differences(marks: Marks, significance: float) -> list[Results]:
    found = between_arms(marks, significance)
    return [{"arm": arm, "against": other, **difference.described()} for (arm, other), difference in found.items()]


def _shared_marks(by_arm: ByArm, perturbation: str | None = None) -> tuple[int, Marks, Marks]:
    """How many tasks every run has answered, and the marks on those before and after training."""
    before, after = (
        {arm: [_marks(run, policy, perturbation) for run in runs] for arm, runs in by_arm.items()}
        for policy in ("baseline", "final")
    )
    every = [set(marks) for side in (before, after) for runs in side.values() for marks in runs]
    tasks = sorted(set.intersection(*every))
    untrained, trained = (
        {arm: np.array([[marks[task] for task in tasks] for marks in runs], float) for arm, runs in side.items()}
        for side in (before, after)
    )
    return len(tasks), untrained, trained


def _marks(run: FinishedRun, policy: str, perturbation: str | None) -> dict[str, bool]:
    if perturbation:
        further = read_table(run.folder.benchmarks[policy], "evaluation").to_pylist()
        answers = by_perturbation(further).get(perturbation, [])
    else:
        answers = run.holdout_answers(policy)
    return {row["task_id"]: row["correct"] for row in greedy_rows(answers)}


def _family_rows(results: Results) -> Rows:
    def mean(runs: Sequence[Results], family: str) -> str:
        scores = [run["by_family"][family] for run in runs]
        return percent(None if None in scores else sum(scores) / len(scores))

    return [
        {"Arm": name} | {f" {family}": mean(arm["runs"], family) for family in arm["runs"][0]["by_family"]}
        for name, arm in results["arms"].items()
    ]


def _draw_gains(results: Results) -> ComparisonPlot:
    arms = results["arms"]
    axes = new_axes(7, 1.3 + 0.4 * len(arms))
    for row, (arm, colour) in enumerate(zip(arms.values(), itertools.cycle(ARM_COLOURS))):
        axes.plot(100 * np.array(arm["gain"]["interval"]), [row, row], color=colour, lw=2)
        axes.plot(100 * arm["gain"]["difference"], row, "o", color=colour, ms=8)
        by_seed = [100 * (run["accuracy"] - run["untrained_accuracy"]) for run in arm["runs"]]
        axes.plot(by_seed, [row] * len(by_seed), "|", color="#374151", ms=12)
    axes.axvline(0, color="#9ca3af")
    axes.set_yticks(range(len(arms)), list(arms))
    axes.set_ylim(len(arms) - 0.5, -0.5)
    axes.set_xlabel("points; the dot is the mean, the bar its interval, and each tick a seed")
    return finish(axes, "gains", "Hold-out gain over the untrained model")


def _draw_perturbed(results: Results) -> ComparisonPlot:
    arms = results["arms"]
    rows = {"As it is": [[run["accuracy"] for run in arm["runs"]] for arm in arms.values()]}
    for name, found in results["perturbations"].items():
        rows[f"{PERTURBATIONS[name]}, {found['tasks']:,} tasks"] = [found["arms"][arm]["by_seed"] for arm in arms]
    # [rows, arms, seeds]
    scores = np.array(list(rows.values()))
    axes = new_axes(7, 1.3 + 0.22 * len(rows) * len(arms))
    dots = []
    for number, colour in zip(range(len(arms)), itertools.cycle(ARM_COLOURS)):
        places = np.arange(len(rows)) + 0.6 * ((number + 0.5) / len(arms) - 0.5)
        dots += axes.plot(scores[:, number].mean(1), places, "o", color=colour, ms=8)
        axes.plot(scores[:, number], places, "|", color=colour, ms=10)
    axes.legend(dots, arms, frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    axes.set_yticks(range(len(rows)), list(rows))
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.xaxis.set_major_formatter(as_percent)
    axes.set_xlabel("the dot is the mean, and each tick a seed")
    return finish(axes, "perturbations", "Hold-out accuracy, reworded and attacked")
