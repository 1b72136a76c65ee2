"""A validation's figures, as columns of the metrics table."""

from collections.abc import Sequence

from verigrad.evaluation.returns import score_episodes
from verigrad.evaluation.scores import greedy_rows, mean_or_none
from verigrad.tables.columns import Row
from verigrad.tables.values import Kind


def validation_figures(kind: Kind, rows: Sequence[Row]) -> Row:
    if kind == "text":
        return {"validation_accuracy": mean_or_none(row["correct"] for row in greedy_rows(rows))}
    scores = score_episodes(rows)
    return {
        "validation_return": scores["returns"]["clean"],
        "validation_worst_return": scores["worst_return"],
        "validation_accuracy": scores["accuracy"],
        "eval/robustness": scores["robustness"],
    }
