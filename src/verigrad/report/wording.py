"""A summary's figures as rows and sentences, shared by the page, the terminal and the Prefect UI."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from verigrad.control import view as control
from verigrad.experiments.continual.line import Event, name_of
from verigrad.text.evaluation.diagnosis import MANY_CUT_OFF
from verigrad.text.evaluation.gain import clear_direction

Summary = dict[str, Any]

_NEAR_ZERO = 0.05
PERTURBATIONS = {
    "embedding": "Embeddings attacked",
    "typos": "Typing errors",
    "case": "Lower case",
    "reordered": "Premises reordered",
    "irrelevant": "An irrelevant sentence",
}


class Line(NamedTuple):
    label: str
    # One for each of `policy_headings`, then the change from before to after.
    cells: list[str]


def percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.1%}"


def points(value: float) -> str:
    return f"{100 * value:+.1f}"


def accuracy_cell(scores: Summary) -> str:
    if scores["accuracy"] is None:
        return "-"
    low, high = scores["interval"]
    return f"{percent(scores['accuracy'])} ({100 * low:.0f} to {100 * high:.0f})"


def gain_cell(gain: Summary | None) -> str:
    if gain is None:
        return "-"
    low, high = gain["interval"]
    return f"{points(gain['difference'])} ({100 * low:+.0f} to {100 * high:+.0f})"


def policy_headings(summary: Summary) -> dict[str, str]:
    """The best checkpoint has a column only if it is not the last one."""
    headings = {"baseline": "Before", "final": "After"}
    if summary["best"]["round"] != summary["rounds"]:
        headings["best"] = f"Best (round {summary['best']['round']})"
    if summary["ema"]:
        headings["ema"] = "Averaged"
    return headings


def before_and_after(summary: Summary) -> list[Line]:
    policies, gain = [summary[name] for name in policy_headings(summary)], summary["gain"] or {"by_family": {}}
    before, after = policies[:2]
    lines = [Line("Accuracy", [*map(accuracy_cell, policies), gain_cell(summary["gain"])])]
    for family in before["by_family"] if len(before["by_family"]) > 1 else ():
        cells = [accuracy_cell(scores["by_family"][family]) for scores in policies]
        lines.append(Line(f"  {family}", [*cells, gain_cell(gain["by_family"].get(family))]))
    k = before["k"]
    shares = {
        "well_formed": "Well-formed",
        "cut_off": "Cut off",
        "avg_at_k": f"avg@{k}",
        "pass_at_k": f"pass@{k}",
        "cons_at_k": f"cons@{k}",
    }
    for key, label in shares.items():
        change = "-" if None in (before[key], after[key]) else points(after[key] - before[key])
        lines.append(Line(label, [*(percent(scores[key]) for scores in policies), change]))
    seconds = (summary["seconds_per_answer"][name] for name in policy_headings(summary))
    lines.append(Line("Time an answer", [*(f"{1000 * each:.0f} ms" for each in seconds), ""]))
    if any(scores["verifier_errors"] for scores in policies):
        lines.append(Line("Verifier errors", [*(str(scores["verifier_errors"]) for scores in policies), ""]))
    return lines


def score_rows(summary: Summary) -> list[dict[str, str]]:
    if summary["kind"] == "control":
        return control.return_rows(summary, policy_headings(summary))
    headings = ["Hold-out", *policy_headings(summary).values(), "Change, points"]
    return [dict(zip(headings, [line.label.strip(), *line.cells], strict=True)) for line in before_and_after(summary)]


def perturbation_rows(summary: Summary) -> list[dict[str, str]]:
    return [
        {
            "Hold-out, changed": f"{PERTURBATIONS[name]}, {scores['final']['n']:,} tasks",
            "Before": accuracy_cell(scores["baseline"]),
            "After": accuracy_cell(scores["final"]),
            "Change, points": gain_cell(scores["gain"]),
            "After, unchanged": percent(scores["final_clean"]["accuracy"]),
        }
        for name, scores in (summary["perturbations"] or {}).items()
    ]


def benchmark_rows(summary: Summary) -> list[dict[str, str]]:
    rows = []
    for result in (summary["benchmarks"] or {}).values():
        before, after, k = result["baseline"], result["final"], result["baseline"]["k"]
        shares = {f"{name}@{k}": f"{name}_at_k" for name in ("avg", "pass", "cons")} | {"Cut off": "cut_off"}
        rows.append(
            {
                "Benchmark": f"{result['title']}, {before['n']:,} tasks",
                "Before": accuracy_cell(before),
                "After": accuracy_cell(after),
                "Change, points": gain_cell(result["gain"]),
                **{label: f"{percent(before[key])} to {percent(after[key])}" for label, key in shares.items()},
            }
        )
    return rows


def benchmark_remarks(title: str, scores: Summary, trained_on: int = 0) -> list[str]:
    remarks = []
    if (scores["accuracy"] or 0) < _NEAR_ZERO:
        remarks.append(f"A score near zero on {title} is the truth for a small model, and not a fault in the scoring.")
    if (scores["cut_off"] or 0) > MANY_CUT_OFF:
        remarks.append(f"{scores['cut_off']:.0%} of {title} answers were cut off at benchmarks.max_new_tokens.")
    if trained_on:
        remarks.append(f"{trained_on:,} of the {title} questions are training rows, so that score is no fair test.")
    return remarks


def remarks_on_benchmarks(summary: Summary) -> list[str]:
    results = (summary["benchmarks"] or {}).values()
    return [line for each in results for line in benchmark_remarks(each["title"], each["final"], each["trained_on"])]


def conclusion(summary: Summary) -> str:
    if summary["kind"] == "control":
        return control.conclusion(summary)
    gain = summary["gain"]
    if gain is None:
        return "The verifier scored no hold-out task both before and after, so there is nothing to compare."
    change = (
        f"Hold-out accuracy went from {percent(summary['baseline']['accuracy'])} to "
        f"{percent(summary['final']['accuracy'])} on {gain['n']:,} tasks"
    )
    if not (direction := clear_direction(gain)):
        return f"{change}. That is no clear difference: chance alone could give it."
    account = f"{change}. That {'gain' if direction > 0 else 'loss'} is larger than chance would give."
    has_forgotten = any(each["kind"] in ("category_fell", "retention_fell") for each in summary.get("diagnosis", ()))
    return f"{account} But the model clearly got worse on some tasks." if direction > 0 and has_forgotten else account


def best_checkpoint(summary: Summary) -> str:
    if (number := summary["best"]["round"]) == summary["rounds"]:
        return "The last checkpoint is also the best on validation."
    if number == 0:
        return "No checkpoint matched the starting policy on validation."
    return f"The best checkpoint on validation is that of round {number}."


def phase_lines(summary: Summary) -> list[str]:
    lines = []
    for phase in summary["phases"] or ():
        rounds = f"{phase['rounds']} round{'' if phase['rounds'] == 1 else 's'} of {phase['algorithm'].upper()}"
        early = "" if phase["stop_reason"] == "rounds" else f", ended early ({phase['stop_reason'].replace('_', ' ')})"
        score = phase["validation_accuracy"]
        lines.append(
            f"{phase['name']}: {rounds}{early}." + ("" if score is None else f" Validation: {percent(score)}.")
        )
    return lines


def retention_rows(summary: Summary) -> list[dict[str, str]]:
    return [
        {
            "Retention set": f"{name}, {scores['final']['n']:,} tasks",
            "Before": accuracy_cell(scores["baseline"]),
            "After": accuracy_cell(scores["final"]),
            "Change, points": gain_cell(scores["gain"]),
        }
        for name, scores in (summary.get("retention") or {}).items()
    ]


def promotion_test(summary: Summary) -> str:
    if not (test := summary["promotion"]) or not (gain := test["gain"]):
        return ""
    account = (
        f"{percent(test['candidate_accuracy'])} against {percent(test['incumbent_accuracy'])} on {gain['n']:,} "
        f"test tasks (p = {gain['p_value']:.2g})"
    )
    finds = f"The promotion test finds this run's policy of round {test['round']}"
    if losses := test.get("losses"):
        groups = "; ".join(f"{name} ({_change(test['guarded'][name])})" for name in losses)
        return f"{finds} worse than {name_of(test['parent'])} on {groups}. Overall it has {account}."
    is_worse = gain["difference"] < 0 and gain["p_value"] < test["significance"]
    if gain["difference"] > 0 and gain["p_value"] < test["significance"] and not test["passed"]:
        return f"{finds} better overall, {account}, but still behind where earlier candidates were refused."
    finding = "better" if test["passed"] else "worse" if is_worse else "not clearly better"
    return f"{finds} {finding} than {name_of(test['parent'])}: {account}."


def promotion_rows(summary: Summary) -> list[dict[str, str]]:
    test = summary["promotion"] or {}
    return [
        {
            "Promotion test": name[0].upper() + name[1:],
            "Tasks": f"{counts['tasks']:,}",
            "Incumbent": f"{counts['incumbent']:,}",
            "Candidate": f"{counts['candidate']:,}",
            "Finding": "worse" if name in test["losses"] else "",
        }
        for name, counts in test.get("guarded", {}).items()
    ]


def _change(counts: Summary) -> str:
    return f"{counts['incumbent']:,} to {counts['candidate']:,} of {counts['tasks']:,}"


def history_rows(events: Sequence[Event]) -> list[dict[str, str]]:
    """`Test` and `Hold-out` have the right answers of the incumbent and then of the candidate, to the same tasks."""
    return [
        {
            "Time (UTC)": event.time[:16].replace("T", " "),
            "Generation": "-" if event.outcome == "skipped" else str(event.generation),
            "From": "-" if event.parent is None else str(event.parent if event.start is None else event.start),
            "Outcome": event.outcome,
            "Test": _change(event.test.model_dump()) if event.test else "-",
            "Hold-out": _change(event.holdout.model_dump()) if event.holdout else percent(event.holdout_accuracy),
            "Incumbent": str(event.incumbent_after),
            "Why": _cause_of(event),
        }
        for event in events
    ]


def _cause_of(event: Event) -> str:
    if event.losses:
        return f"Worse on {'; '.join(event.losses)}."
    return event.message if event.outcome in ("skipped", "abandoned") else ""


def format_share(summary: Summary) -> str:
    gain = summary["gain"]
    if gain is None or summary["kind"] == "control":
        return ""
    return (
        f"Of the {points(gain['difference'])} points, {points(gain['from_format'])} are on tasks with a malformed "
        f"answer before or after, so may be format alone; {points(gain['from_content'])} are on well-formed answers."
    )
