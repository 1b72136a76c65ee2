"""Scores on the retention sets. Their answers are stored with the benchmarks'."""

from collections.abc import Sequence
from typing import Any

from verigrad.text.evaluation.gain import paired_gain
from verigrad.text.evaluation.scores import accuracy
from verigrad.types import Row
from verigrad.util.rows import group_by

_PREFIX = "retention/"


def marked(row: Row) -> Row:
    return row | {"source": _PREFIX + row["source"]}


def retention_answers(rows: Sequence[Row]) -> list[Row]:
    """Those among `rows`, each with its set's name as its source."""
    return [row | {"source": row["source"].removeprefix(_PREFIX)} for row in rows if row["source"].startswith(_PREFIX)]


def score_retention(before: Sequence[Row], after: Sequence[Row]) -> dict[str, Any]:
    earlier = group_by(before, "source")
    return {
        name: {"baseline": accuracy(earlier[name]), "final": accuracy(rows), "gain": paired_gain(earlier[name], rows)}
        for name, rows in group_by(after, "source").items()
    }
