"""Write the files that report a completed run. `metrics` always begins with a row for round 0."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from verigrad.report.plots import draw_curves
from verigrad.report.view import View, best_checkpoint, read_results
from verigrad.store.files import read_json, refuse_foreign_report, write_csv, write_json, write_text
from verigrad.store.run_folder import RunFolder
from verigrad.types import Row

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
    summary = read_results(folder)
    gain = summary["gain"] or {"difference": None, "interval": None}
    low, high = gain["interval"] or (None, None)
    figures = {
        **view.account(summary).headline_scores,
        "gain": gain["difference"],
        "gain_low": low,
        "gain_high": high,
        "rounds_done": summary["rounds"],
    }
    refuse_foreign_report(out / "metrics.json", [out / "training.csv", out / "validation.csv"])
    write_json(out / "metrics.json", figures)
    write_csv(out / "training.csv", _TRAINING, metrics[1:])
    score = view.validation_score
    validated = [row | {"score": row[score]} for row in metrics if row.get(score) is not None]
    write_csv(out / "validation.csv", [*metrics[0], "score"], validated)
