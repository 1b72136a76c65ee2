"""The figures and phrases that every kind's reports write alike."""

from typing import Any

# What summary.json holds, or a part of it.
Summary = dict[str, Any]
# What a comparison's full_results.json holds, or a part of it.
Results = dict[str, Any]
# A table for people to read. Each row has its cells by heading.
Rows = list[dict[str, str]]


def percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.1%}"


def policy_headings(summary: Summary) -> dict[str, str]:
    """The heading of each scored policy's column. The best checkpoint has one only if it is not the last."""
    headings = {"baseline": "Before", "final": "After"}
    if summary["best"]["round"] != summary["rounds"]:
        headings["best"] = f"Best (round {summary['best']['round']})"
    if summary["ema"]:
        headings["ema"] = "Averaged"
    return headings


def best_checkpoint(summary: Summary) -> str:
    number = summary["best"]["round"]
    if number == summary["rounds"]:
        return "The last checkpoint is also the best on validation."
    if number == 0:
        return "No checkpoint matched the starting policy on validation."
    return f"The best checkpoint on validation is that of round {number}."


def name_of(generation: int) -> str:
    return f"generation {generation}" if generation else "the starting policy"
