"""A validation's figures, as columns of the metrics table."""

from collections.abc import Sequence

from verigrad.control.scores import score_episodes
from verigrad.text.evaluation.scores import greedy_rows
from verigrad.types import KindName, Row
from verigrad.util.rows import mean_or_none


def validation_figures(kind: KindName, rows: Sequence[Row]) -> Row:
    if kind == "text":
        return {"validation_accuracy": mean_or_none(row["correct"] for row in greedy_rows(rows))}
    scores = score_episodes(rows)
    return {
        "validation_return": scores["returns"]["clean"],
        "validation_worst_return": scores["worst_return"],
        "validation_accuracy": scores["accuracy"],
        "eval/robustness": scores["robustness"],
    }
