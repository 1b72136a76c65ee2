"""What a comparison of language-model pipelines shows, gathered from its finished runs."""

from collections.abc import Mapping, Sequence

import numpy as np

from verigrad.experiments.comparison.arms import ArmRun
from verigrad.experiments.comparison.finished_run import Results, mean_of, of_any_run
from verigrad.experiments.kinds import require_text
from verigrad.store.files import read_json
from verigrad.store.parquet import read_table
from verigrad.text.evaluation.perturbations import by_perturbation
from verigrad.text.evaluation.scores import greedy_rows
from verigrad.util.errors import RunError
from verigrad.util.intervals import SIGNIFICANCE, Marks, between_arms, over_untrained

_SCORES = ("accuracy", "avg_at_k", "pass_at_k", "cons_at_k", "cut_off")
_TOTALS = ("samples", "completion_tokens", "updates")
_AT_THE_END = {"final_reward": "mean_reward", "final_loss": "loss", "final_length": "mean_length"}
FIGURES = (*_SCORES, *_AT_THE_END, "seconds", "peak_memory", "budget_used", *_TOTALS)
_CURVES = ("round", "budget_used", "validation_accuracy", "mean_reward", "mean_length", "entropy", "cut_off")
_ByArm = Mapping[str, Sequence[ArmRun]]


def gather_accuracies(name: str, by_arm: _ByArm) -> Results:
    untrained, trained = _shared_marks(by_arm)
    if (tasks := next(iter(trained.values())).shape[1]) < 2:
        raise RunError(f"{name}: fewer than two hold-out tasks were scored in every run, so nothing can be compared.")
    gains, config = (
        over_untrained(trained, untrained),
        require_text(next(iter(by_arm.values()))[0].plan.config, "accuracy"),
    )
    perturbed = {each: _perturbed(by_arm, each, len(config.perturbations)) for each in config.perturbations}
    return {
        "tasks": tasks,
        "k": config.evaluation.k,
        "arms": {arm: {**_of_arm(runs), "gain": gains[arm].described()} for arm, runs in by_arm.items()},
        "differences": _differences(trained, SIGNIFICANCE),
        "perturbations": {each: found for each, found in perturbed.items() if found},
    }


def _perturbed(by_arm: _ByArm, name: str, among: int) -> Results | None:
    untrained, trained = _shared_marks(by_arm, name)
    if (tasks := next(iter(trained.values())).shape[1]) < 2:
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


def _shared_marks(by_arm: _ByArm, perturbation: str | None = None) -> tuple[Marks, Marks]:
    """Before and after, on the tasks that every run has answered."""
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
    return untrained, trained


def _marks(run: ArmRun, policy: str, perturbation: str | None) -> dict[str, bool]:
    folder = run.folder
    path = folder.benchmarks[policy] if perturbation else folder.baseline if policy == "baseline" else folder.trained
    answers = read_table(path, "evaluation").to_pylist()
    if perturbation:
        answers = by_perturbation(answers).get(perturbation, [])
    return {row["task_id"]: row["correct"] for row in greedy_rows(answers) if row["policy"] == policy}


def _of_arm(runs: Sequence[ArmRun]) -> Results:
    config, each = require_text(runs[0].plan.config, runs[0].plan.name), list(map(_of_run, runs))
    return {
        "method": config.method,
        "is_given_answers": any(phase.algorithm.is_given_answers for phase in config.by_phase.values()),
        "mean": {name: mean_of(each, name) for name in ("untrained_accuracy", *FIGURES)},
        "runs": each,
        "config": config.model_dump(mode="json", exclude={"seed", "schedule", "promotion"}),
    }


def _of_run(run: ArmRun) -> Results:
    summary = read_json(run.folder.summary)
    return {
        **of_any_run(run, _AT_THE_END, _TOTALS, _CURVES),
        "untrained_accuracy": summary["baseline"]["accuracy"],
        **{name: summary["final"][name] for name in _SCORES},
        "by_family": {family: scores["accuracy"] for family, scores in summary["final"]["by_family"].items()},
    }
