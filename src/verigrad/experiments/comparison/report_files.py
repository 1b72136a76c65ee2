"""A comparison's report, table and results, as files."""

import csv
import io
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import fmean
from types import ModuleType

from verigrad.experiments.comparison import compared_accuracies, compared_returns
from verigrad.experiments.comparison.compared import Rows
from verigrad.experiments.comparison.finished_run import Results
from verigrad.experiments.comparison.plots import ComparisonPlot, draw_comparison
from verigrad.report.markdown import escape
from verigrad.store.files import refuse_foreign_report, replacing, write_json, write_text

REPORT, RESULTS = "COMPARISON_REPORT.md", "full_results.json"


def write_comparison(results: Results, out: Path) -> list[ComparisonPlot]:
    plots = draw_comparison(results)
    names = ["comparison_table.csv", REPORT, *(plot.file_name for plot in plots)]
    refuse_foreign_report(out / RESULTS, [out / name for name in names])
    write_json(out / RESULTS, results)
    for plot in plots:
        with replacing(out / plot.file_name) as temporary:
            temporary.write_bytes(plot.png)
    write_text(out / "comparison_table.csv", _as_csv(results))
    write_text(out / REPORT, as_markdown(results, plots, lambda plot: plot.file_name))
    return plots


def _wording(results: Results) -> ModuleType:
    return compared_returns if results["kind"] == "control" else compared_accuracies


def conclusion(results: Results) -> str:
    return _wording(results).conclusion(results)


def score_rows(results: Results) -> Rows:
    return _wording(results).score_rows(results)


def difference_rows(results: Results) -> Rows:
    return _wording(results).difference_rows(results)


def remarks(results: Results) -> Iterator[str]:
    yield from _wording(results).own_remarks(results)
    yield from _differences_in_code(results)
    for name, arm in results["arms"].items():
        for run in arm["runs"]:
            if run["budget_used"] < results["samples"]:
                yield f"{name}, seed {run['seed']}, used only {run['budget_used']:,} samples. {run['message']}"
            yield from (f"{name}, seed {run['seed']}: {alarm}" for alarm in run["alarms"])


def _differences_in_code(results: Results) -> Iterator[str]:
    """Finished runs are kept, so they may be from before an edit or an upgrade."""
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


def as_markdown(results: Results, plots: Sequence[ComparisonPlot], link: Callable[[ComparisonPlot], str]) -> str:
    noted = "\n".join(f"- {escape(remark)}" for remark in remarks(results))
    parts = [
        f"# Comparison: {escape(results['comparison'])}",
        f"**{escape(conclusion(results))}**",
        *_wording(results).paragraphs(results),
        *(["## Remarks", noted] if noted else []),
        "## Plots",
        *(f"![{plot.title}]({link(plot)})" for plot in plots),
    ]
    return "\n\n".join(parts) + "\n"


def _as_csv(results: Results) -> str:
    """A row for each run, then one for its arm's mean. Names begin with a letter or digit, so none is a formula."""
    text = io.StringIO()
    gain_columns = ("gain", "gain_low", "gain_high")
    perturbed = {f"accuracy_{name}": found["arms"] for name, found in results.get("perturbations", {}).items()}
    columns = ("arm", "seed", *_wording(results).COLUMNS, *gain_columns, *perturbed)
    writer = csv.DictWriter(text, columns, extrasaction="ignore", lineterminator="\n")
    writer.writeheader()
    for name, arm in results["arms"].items():
        gain = dict(zip(gain_columns, [arm["gain"]["difference"], *arm["gain"]["interval"]], strict=True))
        rows = [*map(dict, arm["runs"]), {**arm["mean"], **gain, "seed": "mean"}]
        for column, scores in perturbed.items():
            by_seed = scores[name]["by_seed"]
            for row, accuracy in zip(rows, [*by_seed, fmean(by_seed)], strict=True):
                row[column] = accuracy
        for row in rows:
            writer.writerow({"arm": name} | {key: round(v, 5) if isinstance(v, float) else v for key, v in row.items()})
    return text.getvalue()
