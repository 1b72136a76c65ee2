"""Scores on hold-out tasks that were reworded or attacked. Their answers are stored with the benchmarks'."""

from collections.abc import Sequence
from typing import Any

from verigrad.text.evaluation.gain import paired_gain
from verigrad.text.evaluation.scores import accuracy
from verigrad.types import Row
from verigrad.util.rows import group_by

_PREFIX = "holdout/"


def marked(row: Row, name: str) -> Row:
    return row | {"source": _PREFIX + name, "task_id": f"{name}/{row['task_id']}"}


def by_perturbation(rows: Sequence[Row]) -> dict[str, list[Row]]:
    """With the ids that the tasks have in the hold-out."""
    return {
        source.removeprefix(_PREFIX): [row | {"task_id": row["task_id"].partition("/")[2]} for row in own]
        for source, own in group_by(rows, "source").items()
        if source.startswith(_PREFIX)
    }


def score_perturbations(before: Sequence[Row], after: Sequence[Row], clean: Sequence[Row]) -> dict[str, Any]:
    """`clean` is the final policy on the hold-out as it is."""
    earlier, scores = by_perturbation(before), {}
    for name, answers in by_perturbation(after).items():
        asked = {row["task_id"] for row in answers}
        scores[name] = {
            "baseline": accuracy(earlier[name]),
            "final": accuracy(answers),
            "gain": paired_gain(earlier[name], answers),
            "final_clean": accuracy([row for row in clean if row["task_id"] in asked]),
        }
    return scores
