"""Group and average the rows of a table."""

from collections import defaultdict
from collections.abc import Iterable
from statistics import fmean
from typing import Any

from verigrad.types import Row


def mean_or_none(values: Iterable[float]) -> float | None:
    listed = list(values)
    return fmean(listed) if listed else None


def group_by(rows: Iterable[Row], column: str) -> dict[Any, list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[row[column]].append(row)
    return dict(groups)


def mean_of(rows: Iterable[Row], column: str) -> float | None:
    """A column's mean, over the rows that have a value in it."""
    return mean_or_none(row[column] for row in rows if row.get(column) is not None)
