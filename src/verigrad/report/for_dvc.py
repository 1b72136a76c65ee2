"""The few figures and curves that `dvc exp show`, `dvc metrics` and `dvc plots` read.

Their paths do not depend on the pipeline's name, so any two experiments can be compared.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from verigrad.report.view import View
from verigrad.store.files import read_json, refuse_foreign_report, write_csv, write_json
from verigrad.store.run_folder import RunFolder
from verigrad.types import Row

_TRAINING = ("round", "mean_reward", "accuracy", "signal_share", "entropy", "mean_length")


def write_metrics_and_plots(folder: RunFolder, view: View[Any], metrics: Sequence[Row], out: Path) -> None:
    """Write metrics.json and two CSV files into `out`. `metrics` begins with a row for round 0."""
    summary = read_json(folder.summary)
    gain = summary["gain"] or {"difference": None, "interval": None}
    low, high = gain["interval"] or (None, None)
    figures = {
        **view.headline_scores(summary),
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
