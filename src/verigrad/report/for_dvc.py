"""The few figures and curves that `dvc exp show`, `dvc metrics` and `dvc plots` read.

Their paths do not depend on the pipeline's name, so any two experiments can be compared.
"""

import csv
import io
import json
from collections.abc import Sequence
from pathlib import Path

from verigrad.report.stored import read_curves
from verigrad.store.files import read_json, write_text
from verigrad.store.run_folder import RunFolder
from verigrad.tables.columns import Row

_TRAINING = ("round", "mean_reward", "accuracy", "signal_share", "entropy", "mean_length")


def write_metrics_and_plots(folder: RunFolder, out: Path) -> None:
    summary, curves = read_json(folder.summary), read_curves(folder)
    gain = summary["gain"] or {"difference": None, "interval": [None, None]}
    metrics = {
        **{name: summary[name]["accuracy"] for name in ("baseline", "final", "best")},
        "gain": gain["difference"],
        "gain_low": gain["interval"][0],
        "gain_high": gain["interval"][1],
        "rounds_done": summary["rounds"],
    }
    write_text(out / "metrics.json", json.dumps(metrics, indent=2) + "\n")
    _write_csv(out / "training.csv", _TRAINING, curves[1:])
    validated = [row for row in curves if row["validation_accuracy"] is not None]
    _write_csv(out / "validation.csv", ("round", "validation_accuracy"), validated)


def _write_csv(path: Path, columns: Sequence[str], rows: Sequence[Row]) -> None:
    text = io.StringIO()
    writer = csv.DictWriter(text, columns, extrasaction="ignore", lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    write_text(path, text.getvalue())
