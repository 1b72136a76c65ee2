"""A comparison's plots, as PNG."""

import base64
import io
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from verigrad.control.scores import ATTACKS
from verigrad.experiments.comparison.finished_run import Results
from verigrad.text.view import PERTURBATIONS

# Okabe and Ito's, which stay apart for colour-blind readers.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9", "#000000")
_STYLES = ("-", "--", ":", "-.")
_LABELS = {
    "budget_used": "samples",
    "seconds": "seconds",
    "validation_accuracy": "Validation accuracy",
    "mean_reward": "Training reward",
    "mean_length": "Tokens in an answer",
    "entropy": "Entropy",
    "validation_return": "Validation return",
    "validation_worst_return": "Worst attacked validation return",
}
_CURVES = {
    "accuracy_by_samples": ("validation_accuracy", "budget_used"),
    "accuracy_by_time": ("validation_accuracy", "seconds"),
    "reward_by_samples": ("mean_reward", "budget_used"),
    "length_by_samples": ("mean_length", "budget_used"),
    "entropy_by_samples": ("entropy", "budget_used"),
}
_CONTROL_CURVES = {
    "return_by_samples": ("validation_return", "budget_used"),
    "return_by_time": ("validation_return", "seconds"),
    "attacked_return_by_samples": ("validation_worst_return", "budget_used"),
    **{name: _CURVES[name] for name in ("reward_by_samples", "entropy_by_samples")},
}
# [points] along the axis, and [seeds, points] of values.
_Band = tuple[np.ndarray, np.ndarray]


class ComparisonPlot(NamedTuple):
    file_name: str
    title: str
    png: bytes

    @property
    def data_url(self) -> str:
        return f"data:image/png;base64,{base64.b64encode(self.png).decode()}"


def draw_comparison(results: Results) -> list[ComparisonPlot]:
    first, curves = (_by_radius, _CONTROL_CURVES) if results["kind"] == "control" else (_gains, _CURVES)
    perturbed = [_perturbed(results)] if results.get("perturbations") else []
    return [first(results), *perturbed, *(_curves(results, name, *columns) for name, columns in curves.items())]


def _by_radius(results: Results) -> ComparisonPlot:
    def worst_returns(runs: list[Results]) -> _Band:
        worst = [[min(map(point.get, ATTACKS)) for point in run["by_radius"]] for run in runs]
        return np.array([point["radius"] for point in runs[0]["by_radius"]]), np.array(worst)

    axes = _bands(results, worst_returns, "radius")
    return _finished(axes, "return_by_radius", "Worst attacked hold-out return against radius")


def _gains(results: Results) -> ComparisonPlot:
    arms = results["arms"]
    axes = Figure(figsize=(7, 1.3 + 0.4 * len(arms)), layout="constrained").subplots()
    for row, (arm, colour) in enumerate(zip(arms.values(), itertools.cycle(_COLOURS))):
        axes.plot(100 * np.array(arm["gain"]["interval"]), [row, row], color=colour, lw=2)
        axes.plot(100 * arm["gain"]["difference"], row, "o", color=colour, ms=8)
        by_seed = [100 * (run["accuracy"] - run["untrained_accuracy"]) for run in arm["runs"]]
        axes.plot(by_seed, [row] * len(by_seed), "|", color="#374151", ms=12)
    axes.axvline(0, color="#9ca3af")
    axes.set_yticks(range(len(arms)), list(arms))
    axes.set_ylim(len(arms) - 0.5, -0.5)
    axes.set_xlabel("points; the dot is the mean, the bar its interval, and each tick a seed")
    return _finished(axes, "gains", "Hold-out gain over the untrained model")


def _perturbed(results: Results) -> ComparisonPlot:
    arms = results["arms"]
    rows = {"As it is": [[run["accuracy"] for run in arm["runs"]] for arm in arms.values()]}
    for name, found in results["perturbations"].items():
        rows[f"{PERTURBATIONS[name]}, {found['tasks']:,} tasks"] = [found["arms"][arm]["by_seed"] for arm in arms]
    # [rows, arms, seeds]
    scores = np.array(list(rows.values()))
    axes, dots = Figure(figsize=(7, 1.3 + 0.22 * len(rows) * len(arms)), layout="constrained").subplots(), []
    for number, colour in zip(range(len(arms)), itertools.cycle(_COLOURS)):
        places = np.arange(len(rows)) + 0.6 * ((number + 0.5) / len(arms) - 0.5)
        dots += axes.plot(scores[:, number].mean(1), places, "o", color=colour, ms=8)
        axes.plot(scores[:, number], places, "|", color=colour, ms=10)
    axes.legend(dots, arms, frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    axes.set_yticks(range(len(rows)), list(rows))
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.xaxis.set_major_formatter(_as_percent)
    axes.set_xlabel("the dot is the mean, and each tick a seed")
    return _finished(axes, "perturbations", "Hold-out accuracy, reworded and attacked")


def _curves(results: Results, name: str, column: str, against: str) -> ComparisonPlot:
    def interpolated(runs: list[Results]) -> _Band | None:
        pairs = (zip(run["curves"][against], run["curves"][column], strict=True) for run in runs)
        seeds = [np.array(points).T for each in pairs if (points := [point for point in each if point[1] is not None])]
        if not seeds:
            return None
        # Seeds reach their rounds at different points, so each is interpolated, as far as all of them got.
        grid = np.linspace(max(x[0] for x, _ in seeds), min(x[-1] for x, _ in seeds), 200)
        return grid, np.array([np.interp(grid, x, y) for x, y in seeds])

    axes = _bands(results, interpolated, _LABELS[against], ms=4, markevery=[-1])
    if column == "validation_accuracy":
        axes.yaxis.set_major_formatter(_as_percent)
    return _finished(axes, name, f"{_LABELS[column]} against {'time' if against == 'seconds' else 'samples'}")


def _bands(results: Results, band_of: Callable[[list[Results]], _Band | None], across: str, **markers: Any) -> Any:
    axes = Figure(figsize=(7, 3.6), layout="constrained").subplots()
    looks, lines = itertools.cycle(itertools.product(_STYLES, _COLOURS)), {}
    for (label, arm), (style, colour) in zip(results["arms"].items(), looks, strict=False):
        if band := band_of(arm["runs"]):
            places, values = band
            (lines[label],) = axes.plot(places, values.mean(0), style, color=colour, marker="o", **markers)
            axes.fill_between(places, values.min(0), values.max(0), color=colour, alpha=0.1, lw=0)
    if lines:
        axes.legend(lines.values(), lines.keys(), frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    axes.set_xlabel(f"{across}; the line is the seeds' mean, and the band their range")
    axes.grid(axis="y", color="#e5e7eb")
    return axes


def _as_percent(share: float, _position: float) -> str:
    # Ticks may fall between whole percents.
    return f"{round(100 * share, 6):g}%"


def _finished(axes: Any, name: str, title: str) -> ComparisonPlot:
    axes.set_title(title, loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    image = io.BytesIO()
    axes.figure.savefig(image, format="png", dpi=100)
    return ComparisonPlot(f"{name}.png", title, image.getvalue())
