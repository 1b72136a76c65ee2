"""Draw a run's curves, and those of a comparison's arms."""

import io
import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from verigrad.report.view import ComparisonPlot, Curve, ImageFormat, Plot, Results, View, as_data_url
from verigrad.store.tables import logged_figures
from verigrad.types import Row

COLOURS = ("#2563a8", "#c2570c", "#15703a")
# Okabe and Ito's, which stay apart for colour-blind readers.
ARM_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9", "#000000")
_STYLES = ("-", "--", ":", "-.")
# A function might log a name for each task, and each plot takes a tenth of a second.
_MOST_LOGGED = 24
# [points] along the axis, and [seeds, points] of values.
Band = tuple[np.ndarray, np.ndarray]


def draw_curves(view: View[Any], metrics: Sequence[Row], form: ImageFormat = "svg") -> list[Plot]:
    """Draw the kind's main curve, and every other that some round has a value for."""
    logged = [logged_figures(row) for row in metrics]
    metrics = [row | figures for row, figures in zip(metrics, logged, strict=True)]
    known = {column for row in metrics for column, value in row.items() if value is not None}
    main, *others = *view.curves, *view.reward_curves(metrics)
    for column, _ in Counter(column for figures in logged for column in figures).most_common(_MOST_LOGGED):
        caption = "The mean of what the reward functions gave to log_metric."
        others.append(Curve(f"Logged: {column.partition('/')[2]}", caption, {column: ""}))
    for column, metric in view.config.metrics.items():
        if metric.title:
            others.append(Curve(metric.title, metric.caption, {column: ""}, metric.is_share))
    curves = [main, *(curve for curve in others if known & curve.series.keys())]
    return [Plot(curve.title, curve.caption, _draw(curve, metrics, form)) for curve in curves]


def _draw(curve: Curve, metrics: Sequence[Row], form: ImageFormat) -> str:
    axes = new_axes(4.2, 2.6)
    for (column, label), colour in zip(curve.series.items(), COLOURS, strict=False):
        rows = [row for row in metrics if row.get(column) is not None]
        marker = "o" if len(rows) <= 60 else ""
        axes.plot([r["round"] for r in rows], [r[column] for r in rows], marker=marker, ms=3, color=colour, label=label)
    for before, row in itertools.pairwise(metrics[1:]):
        if row.get("phase") != before.get("phase"):
            axes.axvline(before["round"] + 0.5, color="#9ca3af", ls=":")
    if curve.is_share:
        axes.set_ylim(-0.03, 1.03)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    elif axes.dataLim.ymin >= 0 and "mean_reward" not in curve.series:
        axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
    if len(curve.series) > 1:
        axes.legend(frameon=False)
    axes.set_xlabel("round")
    axes.set_xlim(-0.3, metrics[-1]["round"] + 0.5)
    axes.xaxis.set_major_locator(MaxNLocator(nbins=6, integer=True, steps=[1, 2, 5, 10]))
    return as_url(axes, form)


def new_axes(width: float, height: float) -> Any:
    return Figure(figsize=(width, height), layout="constrained").subplots()


def as_url(axes: Any, form: ImageFormat) -> str:
    """The finished figure, as an image in a data URL."""
    axes.grid(axis="y", color="#e5e7eb")
    return as_data_url(_image(axes, form, dpi=110), form)


def _image(axes: Any, form: ImageFormat, dpi: int) -> bytes:
    axes.spines[["top", "right"]].set_visible(False)
    image = io.BytesIO()
    # A fixed salt and no date, so that the same run gives the same bytes.
    with matplotlib.rc_context({"svg.hashsalt": "verigrad"}):
        axes.figure.savefig(image, format=form, dpi=dpi, metadata={"Date": None})
    return image.getvalue()


def draw_arms(
    results: Results, name: str, column: str, label: str, against: str = "samples", *, is_share: bool = False
) -> ComparisonPlot:
    """Plot one of the runs' curves for every arm, against "samples" or "time"."""
    along, unit = ("seconds", "seconds") if against == "time" else ("budget_used", "samples")

    def interpolated(runs: list[Results]) -> Band | None:
        pairs = (zip(run["curves"][along], run["curves"][column], strict=True) for run in runs)
        seeds = [np.array(points).T for each in pairs if (points := [point for point in each if point[1] is not None])]
        if not seeds:
            return None
        # Seeds reach their rounds at different points, so each is interpolated, as far as all of them got.
        grid = np.linspace(max(x[0] for x, _ in seeds), min(x[-1] for x, _ in seeds), 200)
        return grid, np.array([np.interp(grid, x, y) for x, y in seeds])

    axes = draw_bands(results, interpolated, unit, ms=4, markevery=[-1])
    if is_share:
        axes.yaxis.set_major_formatter(as_percent)
    return finish(axes, f"{name}_by_{against}", f"{label} against {against}")


def draw_bands(results: Results, band_of: Callable[[list[Results]], Band | None], across: str, **markers: Any) -> Any:
    """Make axes with each arm's mean as a line, and its seeds' range as a band."""
    axes = new_axes(7, 3.6)
    looks = itertools.cycle(itertools.product(_STYLES, ARM_COLOURS))
    lines = {}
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


def as_percent(share: float, _position: float) -> str:
    # Ticks may fall between whole percents.
    return f"{round(100 * share, 6):g}%"


def finish(axes: Any, name: str, title: str) -> ComparisonPlot:
    axes.set_title(title, loc="left")
    return ComparisonPlot(f"{name}.png", title, _image(axes, "png", dpi=100))
