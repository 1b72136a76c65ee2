"""report.html: one page that needs no other file and runs no script."""

import json
from collections.abc import Sequence
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from verigrad.experiments.plans import read_plan
from verigrad.loop.curves import read_curves
from verigrad.report import wording
from verigrad.report.curves import draw_by_radius, draw_curves
from verigrad.report.stored import read_results
from verigrad.store.files import read_json, write_text
from verigrad.store.parquet import read_table
from verigrad.store.run_folder import RunFolder
from verigrad.text.evaluation.gain import pair_up
from verigrad.types import Row

_OUTCOMES = {
    (False, True): "Learned",
    (True, False): "Lost",
    (False, False): "Still wrong",
    (True, True): "Still right",
}


def write_report(folder: RunFolder) -> None:
    summary, config, metrics = read_results(folder), read_plan(folder).config, read_curves(folder)
    if config.kind == "control":
        name, own = "control", {"by_radius": draw_by_radius(summary)}
    else:
        name, own = "page", _of_answers(folder, metrics[1:])
    environment = Environment(loader=PackageLoader("verigrad.report", "."), autoescape=True, undefined=StrictUndefined)
    page = environment.get_template(f"{name}.html.jinja").render(
        summary=summary,
        config=config,
        settings=json.dumps(read_json(folder.config), indent=2),
        wording=wording,
        plots=draw_curves(metrics, config),
        **own,
    )
    write_text(folder.report, page)


def _of_answers(folder: RunFolder, metrics: Sequence[Row]) -> dict[str, Any]:
    before = read_table(folder.baseline, "evaluation").to_pylist()
    after = [row for row in read_table(folder.trained, "evaluation").to_pylist() if row["policy"] == "final"]
    questions = {task["id"]: task["question"] for task in read_table(folder.split("holdout"), "split").to_pylist()}
    return {
        "idle_rounds": sum(row["updates"] == 0 for row in metrics),
        **{name: sum(row[name] for row in metrics) for name in ("verifier_errors", "verifier_timeouts")},
        "levels": [str(level) for level in sorted({row["difficulty"] for row in before})],
        "samples": _samples(before, after, questions),
    }


def _samples(before: Sequence[Row], after: Sequence[Row], questions: dict[str, str]) -> dict[str, list[dict[str, Any]]]:
    """For each family, the first task with each outcome and how many share it, so the sample cannot flatter."""
    found: dict[str, dict[str, dict[str, Any]]] = {}
    for old, new in pair_up(before, after):
        outcome = _OUTCOMES[old["correct"], new["correct"]]
        first = {"outcome": outcome, "count": 0, "question": questions[new["task_id"]], "before": old, "after": new}
        found.setdefault(new["category"], {}).setdefault(outcome, first)["count"] += 1
    return {family: [seen[name] for name in _OUTCOMES.values() if name in seen] for family, seen in found.items()}
