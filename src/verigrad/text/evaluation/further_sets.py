"""Scores on the retention sets, and on hold-out tasks that were reworded or attacked.

Their answers are stored with the benchmarks', and are told apart by the beginning of `source`.
"""

from collections.abc import Sequence
from typing import Any

from verigrad.text.evaluation.gain import paired_gain
from verigrad.text.evaluation.scores import accuracy
from verigrad.types import Row
from verigrad.util.rows import group_by

_RETENTION, _PERTURBED = "retention/", "holdout/"


def as_retention(row: Row) -> Row:
    return row | {"source": _RETENTION + row["source"]}


def as_perturbed(row: Row, name: str) -> Row:
    return row | {"source": _PERTURBED + name, "task_id": f"{name}/{row['task_id']}"}


def retention_answers(rows: Sequence[Row]) -> list[Row]:
    """Those among `rows`, each with its set's name as its source."""
    return _among(rows, _RETENTION)


def by_perturbation(rows: Sequence[Row]) -> dict[str, list[Row]]:
    """Each perturbation's answers, with the ids that the tasks have in the hold-out."""
    return group_by((row | {"task_id": row["task_id"].partition("/")[2]} for row in _among(rows, _PERTURBED)), "source")


def _among(rows: Sequence[Row], prefix: str) -> list[Row]:
    return [row | {"source": row["source"].removeprefix(prefix)} for row in rows if row["source"].startswith(prefix)]


def score_retention(before: Sequence[Row], after: Sequence[Row]) -> dict[str, Any]:
    earlier = group_by(before, "source")
    return {name: _change(earlier[name], answers) for name, answers in group_by(after, "source").items()}


def score_perturbations(before: Sequence[Row], after: Sequence[Row], clean: Sequence[Row]) -> dict[str, Any]:
    """`clean` is the final policy on the hold-out as it is."""
    earlier, scores = by_perturbation(before), {}
    for name, answers in by_perturbation(after).items():
        asked = {row["task_id"] for row in answers}
        unchanged = [row for row in clean if row["task_id"] in asked]
        scores[name] = _change(earlier[name], answers) | {"final_clean": accuracy(unchanged)}
    return scores


def _change(before: Sequence[Row], after: Sequence[Row]) -> dict[str, Any]:
    return {"baseline": accuracy(before), "final": accuracy(after), "gain": paired_gain(before, after)}
