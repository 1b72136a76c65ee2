"""The few figures and curves that `dvc exp show`, `dvc metrics` and `dvc plots` read.

Their paths do not depend on the pipeline's name, so any two experiments can be compared.
"""

import csv
import io
from collections.abc import Sequence
from pathlib import Path

from verigrad.loop.curves import read_curves
from verigrad.store.files import read_json, refuse_foreign_report, write_json, write_text
from verigrad.store.run_folder import RunFolder
from verigrad.store.stored_rounds import has_validated
from verigrad.types import Row

_TRAINING = ("round", "mean_reward", "accuracy", "signal_share", "entropy", "mean_length")


def write_metrics_and_plots(folder: RunFolder, out: Path) -> None:
    summary, curves = read_json(folder.summary), read_curves(folder)
    gain, is_control = summary["gain"] or {"difference": None, "interval": None}, summary["kind"] == "control"
    low, high = gain["interval"] or (None, None)
    scores = {name: summary[name] for name in ("baseline", "final", "best")}
    metrics = {
        **{name: own["returns"]["clean"] if is_control else own["accuracy"] for name, own in scores.items()},
        **({"worst_attacked": summary["final"]["worst_return"]} if is_control else {}),
        "gain": gain["difference"],
        "gain_low": low,
        "gain_high": high,
        "rounds_done": summary["rounds"],
    }
    refuse_foreign_report(out / "metrics.json", [out / "training.csv", out / "validation.csv"])
    write_json(out / "metrics.json", metrics)
    _write_csv(out / "training.csv", _TRAINING, curves[1:])
    score = "validation_return" if is_control else "validation_accuracy"
    validated = [row | {"score": row[score]} for row in curves if has_validated(row)]
    _write_csv(out / "validation.csv", [*curves[0], "score"], validated)


def _write_csv(path: Path, columns: Sequence[str], rows: Sequence[Row]) -> None:
    text = io.StringIO()
    writer = csv.DictWriter(text, columns, extrasaction="ignore", lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    write_text(path, text.getvalue())
