"""A comparison's results, gathered from its finished runs, and the files that report them."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import fmean

from verigrad.experiments.comparison.arms import Arms
from verigrad.loop.summary import read_curves
from verigrad.report.comparison_view import ComparisonView, FinishedRun
from verigrad.report.markdown import escape
from verigrad.report.plots import ComparisonPlot
from verigrad.report.view import Results
from verigrad.store.files import read_json, refuse_foreign_report, replacing, write_csv, write_json, write_text
from verigrad.types import Row
from verigrad.util.intervals import SIGNIFICANCE
from verigrad.util.terminal import plain_table, results_console

_REPORT = "COMPARISON_REPORT.md"
_RESULTS = "full_results.json"
_TABLE = "comparison_table.csv"
_GAIN = ("gain", "gain_low", "gain_high")


def gather(arms: Arms) -> Results:
    """Everything that the reports show. It is stored as full_results.json."""
    by_arm: dict[str, list[FinishedRun]] = {arm: [] for arm in arms.declared.arms}
    for run in arms.runs:
        by_arm[run.arm].append(FinishedRun(run.plan.config, run.folder, read_curves(run.folder, run.plan.kind)))
    found = arms.view.gather(arms.name, by_arm)
    first, *others = (run["code"]["packages"] for arm in found["arms"].values() for run in arm["runs"])
    return {
        "comparison": arms.name,
        "kind": arms.runs[0].plan.config.kind,
        "seeds": arms.declared.seeds,
        "samples": arms.declared.samples,
        "significance": SIGNIFICANCE,
        "packages": {name: used for name, used in first.items() if all(other.get(name) == used for other in others)},
        **found,
    }


def write_comparison(view: ComparisonView, results: Results, out: Path) -> list[ComparisonPlot]:
    plots = view.plots(results)
    names = [_TABLE, _REPORT, *(plot.file_name for plot in plots)]
    refuse_foreign_report(out / _RESULTS, [out / name for name in names])
    write_json(out / _RESULTS, results)
    for plot in plots:
        with replacing(out / plot.file_name) as temporary:
            temporary.write_bytes(plot.png)
    rows = [row for arm in results["arms"] for row in _table_rows(view, results, arm)]
    write_csv(out / _TABLE, list(rows[0]), rows)
    write_text(out / _REPORT, as_markdown(view, results, plots, lambda plot: plot.file_name))
    return plots


def print_comparison(view: ComparisonView, out: Path) -> None:
    results = read_json(out / _RESULTS)
    console = results_console()
    console.print(plain_table(view.score_rows(results)), plain_table(view.difference_rows(results)))
    for line in (*remarks(view, results), view.conclusion(results)):
        console.print(line, soft_wrap=True)
    console.print(f"\nReport: {(out / _REPORT).resolve()}", soft_wrap=True)


def remarks(view: ComparisonView, results: Results) -> Iterator[str]:
    yield from view.remarks(results)
    yield from _differences_in_code(results)
    for name, arm in results["arms"].items():
        for run in arm["runs"]:
            if run["budget_used"] < results["samples"]:
                yield f"{name}, seed {run['seed']}, used only {run['budget_used']:,} samples. {run['message']}"
            yield from (f"{name}, seed {run['seed']}: {alarm}" for alarm in run["alarms"])


def _differences_in_code(results: Results) -> Iterator[str]:
    """Say where the runs' code differs. Finished runs are kept, so some may be from before an edit or an upgrade."""
    runs_with: dict[str, dict[str, list[str]]] = {}
    for name, arm in results["arms"].items():
        for run in arm["runs"]:
            hashes = {part.replace("_", " "): value for part, value in run["code"].items() if part != "packages"}
            for part, version in (run["code"]["packages"] | hashes).items():
                runs_with.setdefault(part, {}).setdefault(version, []).append(f"{name}, seed {run['seed']}")
    for part, versions in runs_with.items():
        if len(versions) > 1:
            each = (
                f"{version} in {first}" + (f" and {len(others)} more" if others else "")
                for version, (first, *others) in versions.items()
            )
            yield f"The runs differ in {part}: {'; '.join(each)}. Delete a run's folder to run it again."


def as_markdown(
    view: ComparisonView, results: Results, plots: Sequence[ComparisonPlot], link: Callable[[ComparisonPlot], str]
) -> str:
    noted = "\n".join(f"- {escape(remark)}" for remark in remarks(view, results))
    parts = [
        f"# Comparison: {escape(results['comparison'])}",
        f"**{escape(view.conclusion(results))}**",
        *view.paragraphs(results),
        *(["## Remarks", noted] if noted else []),
        "## Plots",
        *(f"![{plot.title}]({link(plot)})" for plot in plots),
    ]
    return "\n\n".join(parts) + "\n"


def _table_rows(view: ComparisonView, results: Results, name: str) -> Iterator[Row]:
    """A row for each run of an arm, then one for its mean. Names begin with a letter or digit, so none is a formula."""
    arm = results["arms"][name]
    gain = dict(zip(_GAIN, [arm["gain"]["difference"], *arm["gain"]["interval"]], strict=True))
    further = {column: [*seeds, fmean(seeds)] for column, seeds in view.further_scores(results, name).items()}
    for number, figures in enumerate([*arm["runs"], {**arm["mean"], **gain, "seed": "mean"}]):
        row = {column: figures.get(column) for column in ("seed", *view.figures, *_GAIN)}
        row |= {column: values[number] for column, values in further.items()}
        yield {"arm": name} | {key: round(cell, 5) if isinstance(cell, float) else cell for key, cell in row.items()}
