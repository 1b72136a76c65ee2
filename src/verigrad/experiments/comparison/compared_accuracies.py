"""A comparison of language-model pipelines, as rows and paragraphs."""

from collections.abc import Iterator, Sequence
from statistics import fmean

from verigrad.experiments.comparison.accuracies import FIGURES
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
from verigrad.report.markdown import escape, table
from verigrad.report.wording import percent
from verigrad.text.view import PERTURBATIONS, gain_cell

COLUMNS = ("untrained_accuracy", *FIGURES)
_COSTS = {
    "Final reward": ("final_reward", ".2f", 1),
    "Final loss": ("final_loss", ".3f", 1),
    "Final length": ("final_length", ".1f", 1),
    "Time, s": ("seconds", ",.0f", 1),
    "Peak memory, MiB": ("peak_memory", ",.0f", 2**20),
    "Samples": ("samples", ",.0f", 1),
    "Tokens": ("completion_tokens", ",.0f", 1),
    "Updates": ("updates", ",.0f", 1),
}


def conclusion(results: Results) -> str:
    perturbed = [
        f"{PERTURBATIONS[name]}: {who_wins(found['differences'])}"
        for name, found in results["perturbations"].items()
        if any(each["direction"] for each in found["differences"])
    ]
    return " ".join([who_wins(results["differences"]), *perturbed])


def score_rows(results: Results) -> Rows:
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


def difference_rows(results: Results) -> Rows:
    return [
        {
            "Arm": each["arm"],
            "Against": each["against"],
            "Difference, points": gain_cell(each),
            "Verdict": verdict(each),
        }
        for each in results["differences"]
    ]


def _family_rows(results: Results) -> Rows:
    def mean(runs: Sequence[Results], family: str) -> str:
        scores = [run["by_family"][family] for run in runs]
        return percent(None if None in scores else sum(scores) / len(scores))

    return [
        {"Arm": name} | {f" {family}": mean(arm["runs"], family) for family in arm["runs"][0]["by_family"]}
        for name, arm in results["arms"].items()
    ]


def own_remarks(results: Results) -> Iterator[str]:
    if len({arm["mean"]["untrained_accuracy"] for arm in results["arms"].values()}) > 1:
        yield "The arms score differently before training, so their differences are not those of training alone."
    for name, arm in results["arms"].items():
        if arm["is_given_answers"]:
            yield f"{name} is given answers. Each of those tasks counts against the budget as a sampled group would."


def paragraphs(results: Results) -> list[str]:
    name, seeds, families = results["comparison"], results["seeds"], _family_rows(results)
    models = ", ".join(dict.fromkeys(arm["config"]["model"]["name"] for arm in results["arms"].values()))
    return [
        f"`verigrad compare {name}` trained {escape(models)} with seeds {', '.join(map(str, seeds))}, each run on a "
        f"budget of {results['samples']:,} samples. Every run's last policy then answered the same "
        f"{results['tasks']:,} hold-out tasks. Figures are means over the seeds.",
        "## Hold-out scores",
        table(score_rows(results)),
        "Accuracy is that of the greedy answer. The intervals are paired by task, cover the choice of tasks and of "
        f"seeds, and are widened so that {confidence(len(results['arms']))}.",
        *(["## Accuracy by family", table(families)] if len(families[0]) > 2 else []),
        "## Differences",
        table(difference_rows(results)),
        f"These are paired by task and seed, and {confidence(len(results['differences']))}. {NOT_EQUAL}",
        *(_perturbed(results) if results["perturbations"] else []),
        "## Training and its cost",
        table(cost_rows(results, _COSTS)),
        "Final figures are means over the last quarter of the rounds. Each algorithm has its own loss, so losses "
        "do not compare. Time is that of the rounds, with validation. The first runs' peak memory includes scoring the "
        "untrained model, whose scores the others reuse. Samples and tokens count discarded answers too.",
    ]


def _perturbed(results: Results) -> list[str]:
    scores, differences = [], []
    for name, found in results["perturbations"].items():
        label = {"Change": f"{PERTURBATIONS[name]}, {found['tasks']:,} tasks"}
        differences += [label | row for row in difference_rows(found)]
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
