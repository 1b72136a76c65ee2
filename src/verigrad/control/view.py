"""A control run's figures as rows and sentences, shared by the page, the terminal and the Prefect UI."""

from collections.abc import Sequence
from typing import Any

from verigrad.control.diagnosis import direction_of
from verigrad.control.scores import ATTACKS
from verigrad.control.settings import ControlPipeline
from verigrad.report.view import View

Summary = dict[str, Any]
LABELS = {"clean": "Clean", "random": "Random noise", "critic": "Critic attack", "mad": "MAD attack"}


def amount(value: float | None, sign: str = "") -> str:
    """Whole numbers for large returns, and decimals for small ones."""
    if value is None:
        return "-"
    return format(value, f"{sign},.{0 if abs(value) >= 100 else 1 if abs(value) >= 1 else 3 if value else 0}f")


def with_interval(value: float, interval: Sequence[float] | None, sign: str = "") -> str:
    bounds = f" ({amount(interval[0], sign)} to {amount(interval[1], sign)})" if interval else ""
    return amount(value, sign) + bounds


def ratio(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}"


def return_rows(summary: Summary, headings: dict[str, str]) -> list[dict[str, str]]:
    columns = {heading: _cells(summary[name]) for name, heading in headings.items()}
    return [
        {"Hold-out return": label} | {heading: cells[label] for heading, cells in columns.items()}
        for label in columns["Before"]
    ]


def _cells(scores: Summary) -> dict[str, str]:
    returns, intervals = scores["returns"], scores["return_intervals"]
    return {
        **{label: with_interval(returns[name], intervals[name]) for name, label in LABELS.items()},
        "Worst attacked": amount(scores["worst_return"]),
        "Worst over clean": ratio(scores["robustness"]),
        "Steps an episode": amount(scores["mean_length"]),
        **({} if scores["accuracy"] is None else {"Solved": f"{scores['accuracy']:.0%}"}),
    }


def conclusion(summary: Summary) -> str:
    before, after, direction = summary["baseline"], summary["final"], direction_of(summary["gain"])
    change = (
        f"The clean return went from {amount(before['returns']['clean'])} to {amount(after['returns']['clean'])} "
        f"over {after['n']:,} hold-out episodes"
    )
    verdict = ("no clear difference", "a clear gain", "a clear loss")[direction]
    worst = LABELS[min(ATTACKS, key=after["returns"].get)]
    attacked = f" At a radius of {after['radius']:g}, the worst ({worst}) leaves {amount(after['worst_return'])}."
    return f"{change}, which is {verdict}.{attacked if after['radius'] else ''}"


class ControlView(View[ControlPipeline]):
    pass
