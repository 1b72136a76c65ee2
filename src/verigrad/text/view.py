"""A text run as curves, rows and sentences."""

from collections.abc import Sequence
from typing import Any

from verigrad.report.view import Account, Card, Curve, Rows, Summary, Table, View, name_of, percent, policy_headings
from verigrad.store.run_folder import RunFolder
from verigrad.store.tables import REWARDS, reward_scores
from verigrad.text import transcripts
from verigrad.text.evaluation.diagnosis import MANY_CUT_OFF
from verigrad.text.evaluation.scores import clear_direction
from verigrad.text.settings import TextPipeline
from verigrad.text.verdict_rows import are_worth_showing
from verigrad.types import Row

_NEAR_ZERO = 0.05
PERTURBATIONS = {
    "embedding": "Embeddings attacked",
    "typos": "Typing errors",
    "case": "Lower case",
    "reordered": "Premises reordered",
    "irrelevant": "An irrelevant sentence",
}
_CURVES = (
    Curve(
        "Accuracy",
        "Training answers are sampled, and validation answers are greedy.",
        {"accuracy": "training", "validation_accuracy": "validation"},
        is_share=True,
    ),
    Curve("Reward", "The verifier's mean reward, before any punishment for length.", {"mean_reward": ""}),
    Curve(
        "Groups with signal",
        "Those that have something to teach, such as both better and worse answers.",
        {"signal_share": ""},
        is_share=True,
    ),
    Curve("Entropy", "Nats per sampled token. Near zero, the model has stopped exploring.", {"entropy": ""}),
    Curve("Length", "Mean tokens that the model sampled for an answer.", {"mean_length": ""}),
    Curve("Turns", "The model's mean turns in an episode.", {"mean_turns": ""}),
    Curve(
        "Tool calls", "All of a round's calls, and those that got an error.", {"tool_calls": "all", "bad_calls": "bad"}
    ),
    Curve("Out of turns", "Episodes that ran out of turns before they ended.", {"out_of_turns": ""}, is_share=True),
    Curve(
        "Format",
        "Training answers that the verifier could read, and those that hit the length limit.",
        {"well_formed": "well-formed", "cut_off": "cut off"},
        is_share=True,
    ),
)
_LEVEL = Curve("Level", "The mean level of the training tasks, which the curriculum chooses.", {"mean_level": ""})


class TextView(View[TextPipeline]):
    template = "text/page.html.jinja"
    product = "Adapter"
    validation_score = "validation_accuracy"
    format_score = staticmethod(percent)
    print_rollouts = staticmethod(transcripts.print_rollouts)

    def __init__(self, config: TextPipeline) -> None:
        super().__init__(config)
        self.curves = (*_CURVES, _LEVEL) if config.curriculum.enabled else _CURVES

    def reward_curves(self, metrics: Sequence[Row]) -> list[Curve]:
        names = dict.fromkeys(name for row in metrics for name in reward_scores(row))
        caption = "Its own mean before its weight, over the answers that it scored."
        return [Curve(f"Reward: {name}", caption, {REWARDS + name: ""}) for name in names if are_worth_showing(names)]

    def account(self, summary: Summary) -> Account:
        benchmarks = (summary["benchmarks"] or {}).values()
        retention = (summary.get("retention") or {}).items()
        retention_rows = [_before_and_after("Retention set", name, scores) for name, scores in retention]
        tables = {
            "guessing": Table("The hold-out by level, beside what guessing would score", _guessing_rows(summary)),
            "episodes": Table("The hold-out's episodes, before and after", _episode_rows(summary)),
            "promotion": Table("Right answers in the promotion test", _promotion_rows(summary["promotion"] or {})),
            "retention": Table("Retention sets, before and after", retention_rows),
            "perturbations": Table("The hold-out, reworded and attacked", _perturbation_rows(summary)),
            "benchmarks": Table("External benchmarks, before and after", list(map(_benchmark_row, benchmarks))),
        }
        remarks = (benchmark_remarks(each["title"], each["final"], each["trained_on"]) for each in benchmarks)
        return Account(
            conclusion(summary),
            _score_rows(summary),
            {name: summary[name]["accuracy"] for name in ("baseline", "final", "best")},
            breakdown=_format_share(summary["gain"]) if summary["gain"] else "",
            promotion=_promotion_test(summary["promotion"]),
            phases=[_phase_line(each, self.config.in_phase(each["name"]).method) for each in summary["phases"] or ()],
            tables={key: table for key, table in tables.items() if table.rows},
            remarks=[line for lines in remarks for line in lines],
        )

    def page_context(self, folder: RunFolder, summary: Summary, metrics: Sequence[Row]) -> dict[str, Any]:
        levels = {level for scores in summary["baseline"]["by_family"].values() for level in scores["by_level"]}
        return {
            "idle_rounds": sum(row["updates"] == 0 for row in metrics[1:]),
            **{name: sum(row[name] for row in metrics[1:]) for name in ("verifier_errors", "verifier_timeouts")},
            "levels": sorted(levels, key=int),
            "samples": transcripts.holdout_samples(folder),
            "as_read": transcripts.as_read,
            "percent": percent,
            "points": points,
        }

    def card(self, folder: RunFolder, summary: Summary) -> Card:
        return Card("samples", "Rollouts of the first and last round", transcripts.rollout_samples(folder))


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


def conclusion(summary: Summary) -> str:
    gain = summary["gain"]
    if gain is None:
        return "The verifier scored no hold-out task both before and after, so there is nothing to compare."
    change = (
        f"Hold-out accuracy went from {percent(summary['baseline']['accuracy'])} to "
        f"{percent(summary['final']['accuracy'])} on {gain['n']:,} tasks"
    )
    if too_long := summary["baseline"].get("too_long"):
        change += f", with {too_long:,} counted as wrong for a prompt that is too long for the model"
    direction = clear_direction(gain)
    if not direction:
        return f"{change}. That is no clear difference: chance alone could give it."
    account = f"{change}. That {'gain' if direction > 0 else 'loss'} is larger than chance would give."
    has_forgotten = any(each["kind"] in ("category_fell", "retention_fell") for each in summary.get("diagnosis", ()))
    return f"{account} But the model clearly got worse on some tasks." if direction > 0 and has_forgotten else account


def _format_share(gain: Summary) -> str:
    return (
        f"Of the {points(gain['difference'])} points, {points(gain['from_format'])} are on tasks with a malformed "
        f"answer before or after, so may be format alone; {points(gain['from_content'])} are on well-formed answers."
    )


def _phase_line(phase: Summary, method: str) -> str:
    rounds = f"{phase['rounds']} round{'' if phase['rounds'] == 1 else 's'} of {method}"
    early = "" if phase["stop_reason"] == "rounds" else f", ended early ({phase['stop_reason'].replace('_', ' ')})"
    score = phase["validation_accuracy"]
    return f"{phase['name']}: {rounds}{early}." + ("" if score is None else f" Validation: {percent(score)}.")


def _score_rows(summary: Summary) -> Rows:
    headings = policy_headings(summary)
    policies = [summary[name] for name in headings]
    before, after = policies[:2]
    gains = summary["gain"]["by_family"] if summary["gain"] else {}
    lines = [["Accuracy", *map(accuracy_cell, policies), gain_cell(summary["gain"])]]
    if len(before["by_family"]) > 1:
        for family in before["by_family"]:
            cells = [accuracy_cell(scores["by_family"][family]) for scores in policies]
            lines.append([f"  {family}", *cells, gain_cell(gains.get(family))])
    for key, label in {"well_formed": "Well-formed", "cut_off": "Cut off", **_at_k(before["k"])}.items():
        change = "-" if None in (before[key], after[key]) else points(after[key] - before[key])
        lines.append([label, *(percent(scores[key]) for scores in policies), change])
    seconds = (summary["seconds_per_answer"][name] for name in headings)
    lines.append(["Time an answer", *(f"{1000 * each:.0f} ms" for each in seconds), ""])
    if any(scores["verifier_errors"] for scores in policies):
        lines.append(["Verifier errors", *(str(scores["verifier_errors"]) for scores in policies), ""])
    return [dict(zip(["Hold-out", *headings.values(), "Change, points"], line, strict=True)) for line in lines]


def _guessing_rows(summary: Summary) -> Rows:
    return [
        {
            "Family and level": f"{family} {level}",
            "After": accuracy_cell(guess["final"]),
            "Guessing": percent(guess["accuracy"]),
            "Best guess": guess["form"],
            "Beaten": "clearly" if guess["beaten"] else "no",
        }
        for family, levels in (summary.get("guessing") or {}).items()
        for level, guess in levels.items()
    ]


def _episode_rows(summary: Summary) -> Rows:
    before, after = (summary[name].get("episodes") for name in ("baseline", "final"))
    if not (before and after):
        return []
    lines = [["Turns", *(f"{each['turns']:.2f}" for each in (before, after))]]
    for tool in sorted(before["calls_by_tool"] | after["calls_by_tool"]):
        lines.append([f"Calls of {tool}", *(f"{each['calls_by_tool'].get(tool, 0):.2f}" for each in (before, after))])
    shares = {
        "bad_calls": "Share of calls that failed",
        "out_of_turns": "Ran out of turns",
        "out_of_tokens": "Ran out of tokens",
        "failures": "The environment failed",
    }
    lines += [[label, percent(before[key]), percent(after[key])] for key, label in shares.items()]
    return [dict(zip(("An episode", "Before", "After"), line, strict=True)) for line in lines]


def _at_k(k: int) -> dict[str, str]:
    """The labels of the scores over k samples."""
    return {f"{name}_at_k": f"{name}@{k}" for name in ("avg", "pass", "cons")}


def _before_and_after(heading: str, name: str, scores: Summary) -> dict[str, str]:
    """The cells that begin the row of any further set of tasks."""
    return {
        heading: f"{name}, {scores['final']['n']:,} tasks",
        "Before": accuracy_cell(scores["baseline"]),
        "After": accuracy_cell(scores["final"]),
        "Change, points": gain_cell(scores["gain"]),
    }


def _perturbation_rows(summary: Summary) -> Rows:
    return [
        _before_and_after("Hold-out, changed", PERTURBATIONS[name], scores)
        | {"After, unchanged": percent(scores["final_clean"]["accuracy"])}
        for name, scores in (summary["perturbations"] or {}).items()
    ]


def _benchmark_row(scores: Summary) -> dict[str, str]:
    before, after = scores["baseline"], scores["final"]
    labels = _at_k(before["k"]) | {"cut_off": "Cut off"}
    shares = {label: f"{percent(before[key])} to {percent(after[key])}" for key, label in labels.items()}
    return _before_and_after("Benchmark", scores["title"], scores) | shares


def benchmark_remarks(title: str, scores: Summary, trained_on: int = 0) -> list[str]:
    remarks = []
    if (scores["accuracy"] or 0) < _NEAR_ZERO:
        remarks.append(f"A score near zero on {title} is the truth for a small model, and not a fault in the scoring.")
    if (scores["cut_off"] or 0) > MANY_CUT_OFF:
        remarks.append(f"{scores['cut_off']:.0%} of {title} answers were cut off at benchmarks.max_new_tokens.")
    if trained_on:
        remarks.append(f"{trained_on:,} of the {title} questions are training rows, so that score is no fair test.")
    return remarks


def _promotion_test(test: Summary | None) -> str:
    """Say how a generation did against the incumbent. `test` is what promotion.json holds."""
    if not test or not test["gain"]:
        return ""
    gain = test["gain"]
    account = (
        f"{percent(test['candidate_accuracy'])} against {percent(test['incumbent_accuracy'])} on {gain['n']:,} "
        f"test tasks (p = {gain['p_value']:.2g})"
    )
    finds = f"The promotion test finds this run's policy of round {test['round']}"
    if losses := test.get("losses"):
        counts = "{} ({incumbent:,} to {candidate:,} of {tasks:,})"
        groups = "; ".join(counts.format(name, **test["guarded"][name]) for name in losses)
        return f"{finds} worse than {name_of(test['parent'])} on {groups}. Overall it has {account}."
    is_clear = gain["p_value"] < test["significance"]
    if is_clear and gain["difference"] > 0 and not test["passed"]:
        return f"{finds} better overall, {account}, but still behind where earlier candidates were refused."
    finding = "better" if test["passed"] else "worse" if is_clear and gain["difference"] < 0 else "not clearly better"
    return f"{finds} {finding} than {name_of(test['parent'])}: {account}."


def _promotion_rows(test: Summary) -> Rows:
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
