"""Report a run: as files, as Markdown for the Prefect UI, and in the terminal. `metrics` begins with round 0."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from verigrad.config.schema import Pipeline
from verigrad.report.plots import draw_curves
from verigrad.report.view import Account, Summary, View, best_checkpoint, escape, fenced, read_results
from verigrad.store.files import read_json, refuse_foreign_report, write_csv, write_json, write_text
from verigrad.store.run_folder import RunFolder
from verigrad.types import Row
from verigrad.util.terminal import plain_table, printable, results_console

# The same for every kind, since dvc.yaml plots them. A column that a run lacks is left empty.
_TRAINING = ("round", "mean_reward", "accuracy", "signal_share", "entropy", "mean_length")


def write_report(folder: RunFolder, view: View[Any], metrics: Sequence[Row]) -> None:
    """Write report.html: one page that needs no other file and runs no script."""
    summary = read_results(folder)
    environment = Environment(loader=PackageLoader("verigrad", "."), autoescape=True, undefined=StrictUndefined)
    page = environment.get_template(view.template).render(
        summary=summary,
        config=view.config,
        settings=json.dumps(read_json(folder.config), indent=2),
        account=view.account(summary),
        best_checkpoint=best_checkpoint(summary),
        plots=draw_curves(view, metrics),
        **view.page_context(folder, summary, metrics),
    )
    write_text(folder.report, page)


def write_metrics_and_plots(folder: RunFolder, view: View[Any], metrics: Sequence[Row], out: Path) -> None:
    """Write metrics.json and two CSV files into `out`, for `dvc exp show`, `dvc metrics` and `dvc plots`.

    Their paths do not depend on the pipeline's name, so any two experiments can be compared.
    """
    summary, score = read_results(folder), view.validation_score
    validated = [row | {"score": row[score]} for row in metrics if row.get(score) is not None]
    figures = {
        "validation": validated[-1]["score"] if validated else None,
        **holdout_figures(view, summary),
        "rounds_done": summary["rounds"],
    }
    refuse_foreign_report(out / "metrics.json", [out / "training.csv", out / "validation.csv"])
    write_json(out / "metrics.json", figures)
    write_csv(out / "training.csv", _TRAINING, metrics[1:])
    write_csv(out / "validation.csv", [*metrics[0], "score"], validated)


def holdout_figures(view: View[Any], summary: Summary) -> dict[str, float | None]:
    """Each policy's score on the hold-out, and the gain with its interval."""
    gain = summary["gain"] or {"difference": None, "interval": None}
    low, high = gain["interval"] or (None, None)
    return {**view.account(summary).headline_scores, "gain": gain["difference"], "gain_low": low, "gain_high": high}


def progress_line(view: View[Any], metrics: Sequence[Row]) -> str:
    score = view.validation_score
    validated = [view.format_score(row[score]) for row in metrics if row.get(score) is not None]
    latest = f" Validation: {validated[0]} to {validated[-1]}." if validated else ""
    return f"Round {metrics[-1]['round']} of {view.config.total_rounds}.{latest}"


def summary(config: Pipeline, folder: RunFolder, results: Summary, account: Account, outcome: str = "") -> str:
    """Sum up a completed run. `outcome` says what became of it as a generation."""
    paragraphs = [
        f"**{escape(outcome)}**" if outcome else "",
        escape(account.promotion),
        *_checks(results.get("checks") or []),
        f"**{account.conclusion}**",
        f"{results['message']} {best_checkpoint(results)}",
        *map(escape, account.phases),
        *(f"**{each['headline']}** {escape(each['evidence'])} {each['advice']}" for each in results["diagnosis"]),
        account.breakdown,
        *account.remarks,
        _whereabouts(config, folder),
    ]
    return "\n\n".join(filter(None, paragraphs))


def _checks(findings: Sequence[Row]) -> list[str]:
    """Each problem as a paragraph, and the rest as a list. They quote the user's rows."""

    def said(finding: Row) -> str:
        return f"{escape(finding['evidence'])} {escape(finding['advice'])}".strip()

    problems = [f"**Problem: {escape(each['headline'])}** {said(each)}" for each in findings if each["alarm"]]
    others = [f"- {escape(each['headline'])} {said(each)}" for each in findings if not each["alarm"]]
    return ["### Checks before training", *problems, "\n".join(others), "### Result"] if findings else []


def stopped(error: BaseException, started: tuple[Pipeline, RunFolder] | None) -> str:
    """Say why a run ended early, and what is kept of it."""
    if isinstance(error, Exception):
        account = f"**The run failed.**\n\n{fenced(str(error) or type(error).__name__)}"
    else:
        account = "**The run was stopped.** Start it again with the same parameters to go on."
    if not started:
        return f"{account}\n\nIt had not begun to train."
    config, folder = started
    kept = f"{folder.finished_rounds()} of {config.total_rounds} rounds are finished and kept."
    return f"{account}\n\n{kept} {_whereabouts(config, folder)}"


def _whereabouts(config: Pipeline, folder: RunFolder) -> str:
    return (
        f"{escape(config.method)} on {escape(config.subject)}, seed {config.seed}. "
        f"The run folder:\n\n{fenced(str(folder.path))}"
    )


def print_closing_table(folder: RunFolder, view: View[Any]) -> None:
    """Print the table of before and after that ends a run, with its diagnosis."""
    summary = read_results(folder)
    account = view.account(summary)
    console = results_console()
    scores = plain_table(account.scores)
    scores.caption = "95% intervals are in brackets."
    scores.caption_justify = "left"
    for column in scores.columns[1:]:
        column.justify = "right"
    console.print(scores)
    lines = (*account.phases, summary["message"], account.conclusion, account.breakdown, account.promotion)
    for line in filter(None, lines):
        console.print(printable(line), soft_wrap=True)
    for table in account.tables.values():
        console.print(plain_table(table.rows))
    for line in account.remarks:
        console.print(line, soft_wrap=True)
    if problems := [finding["headline"] for finding in summary.get("checks") or [] if finding["alarm"]]:
        console.print("\nFound before training")
        for headline in problems:
            console.print(f"  {printable(headline)}", style="bold yellow", soft_wrap=True)
    console.print("\nDiagnosis")
    for finding in summary["diagnosis"]:
        console.print(f"  {finding['headline']}", style="bold yellow" if finding["alarm"] else "bold")
        for line in filter(None, (finding["evidence"], finding["advice"])):
            console.print(f"    {printable(line)}", soft_wrap=True)
    console.print(f"\n{view.product + ':':<9}{folder.adapters['final'].resolve()}", soft_wrap=True)
    console.print(f"Report:  {folder.report.resolve()}", soft_wrap=True)
