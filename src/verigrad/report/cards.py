"""A run as Markdown and tables, for the Prefect UI."""

from collections.abc import Sequence

from verigrad.control.view import amount
from verigrad.experiments.continual.line import Event, name_of
from verigrad.experiments.continual.line_plot import draw_line
from verigrad.loop.plan import Plan
from verigrad.report import wording
from verigrad.report.curves import Plot, draw_by_radius, draw_curves
from verigrad.report.markdown import escape, fenced
from verigrad.report.wording import Summary
from verigrad.store.rollouts import read_rollouts
from verigrad.store.run_folder import RunFolder
from verigrad.types import Row


def progress_line(metrics: Sequence[Row], rounds: int) -> str:
    is_control = "validation_return" in metrics[0]
    score, shown = ("validation_return", amount) if is_control else ("validation_accuracy", wording.percent)
    validated = [shown(row[score]) for row in metrics if row[score] is not None]
    latest = f" Validation: {validated[0]} to {validated[-1]}." if validated else ""
    return f"Round {metrics[-1]['round']} of {rounds}.{latest}"


def curves(plan: Plan, metrics: Sequence[Row]) -> str:
    return "\n\n".join(map(_shown, draw_curves(metrics, plan.config, "png")))


def by_radius(results: Summary) -> str:
    return _shown(draw_by_radius(results, "png"))


def line(events: Sequence[Event]) -> str | None:
    return _shown(plot) if (plot := draw_line(events)) else None


def skipped(event: Event) -> str:
    return f"**{escape(event.message)}**\n\nThe incumbent is still {name_of(event.incumbent_after)}."


def _shown(plot: Plot) -> str:
    return f"### {plot.title}\n\n{plot.caption}\n\n![{plot.title}]({plot.data_url})"


def summary(plan: Plan, folder: RunFolder, results: Summary, outcome: Event | None) -> str:
    paragraphs = [
        f"**{escape(outcome.message)}**" if outcome else "",
        escape(wording.promotion_test(results)),
        *_checks(results.get("checks") or []),
        f"**{wording.conclusion(results)}**",
        f"{results['message']} {wording.best_checkpoint(results)}",
        *map(escape, wording.phase_lines(results)),
        *(f"**{each['headline']}** {escape(each['evidence'])} {each['advice']}" for each in results["diagnosis"]),
        wording.format_share(results),
        *wording.remarks_on_benchmarks(results),
        _whereabouts(plan, folder),
    ]
    return "\n\n".join(filter(None, paragraphs))


def _checks(findings: Sequence[Row]) -> list[str]:
    """Each problem as a paragraph, and the rest as a list. They quote the user's rows."""

    def said(finding: Row) -> str:
        return f"{escape(finding['evidence'])} {escape(finding['advice'])}".strip()

    problems = [f"**Problem: {escape(each['headline'])}** {said(each)}" for each in findings if each["alarm"]]
    others = [f"- {escape(each['headline'])} {said(each)}" for each in findings if not each["alarm"]]
    return ["### Checks before training", *problems, "\n".join(others), "### Result"] if findings else []


def stopped(error: BaseException, started: tuple[Plan, RunFolder] | None) -> str:
    if isinstance(error, Exception):
        account = f"**The run failed.**\n\n{fenced(str(error) or type(error).__name__)}"
    else:
        account = "**The run was stopped.** Start it again with the same parameters to go on."
    if not started:
        return f"{account}\n\nIt had not begun to train."
    plan, folder = started
    kept = f"{folder.finished_rounds()} of {plan.config.total_rounds} rounds are finished and kept."
    return f"{account}\n\n{kept} {_whereabouts(plan, folder)}"


def _whereabouts(plan: Plan, folder: RunFolder) -> str:
    config = plan.config
    return (
        f"{config.method} on {escape(config.subject)}, seed {config.seed}. "
        f"The run folder:\n\n{fenced(str(folder.path))}"
    )


def samples(folder: RunFolder) -> str:
    """Of the first and the last round, each family's first rollout with each verdict, so the choice cannot flatter."""
    first: dict[tuple[int, str, str], Row] = {}
    for number in sorted({1, folder.finished_rounds()}):
        for row in read_rollouts(folder, number):
            first.setdefault((-number, row["category"], row["verdict"]), row)
    return "\n\n".join(
        f"### Round {row['round']}, {escape(row['category'])}: {row['verdict']}\n\n"
        f"{escape(row['question'])}\n\n{fenced(row['completion'])}\n\n{escape(row['feedback'])}"
        for _, row in sorted(first.items())
    )
