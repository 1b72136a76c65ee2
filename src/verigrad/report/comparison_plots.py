"""What the plots of any comparison are drawn with. They are PNG."""

import base64
import io
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from verigrad.report.plots import new_axes
from verigrad.report.wording import Results

# Okabe and Ito's, which stay apart for colour-blind readers.
ARM_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9", "#000000")
_STYLES = ("-", "--", ":", "-.")
# [points] along the axis, and [seeds, points] of values.
Band = tuple[np.ndarray, np.ndarray]


class ComparisonPlot(NamedTuple):
    file_name: str
    title: str
    png: bytes

    @property
    def data_url(self) -> str:
        return f"data:image/png;base64,{base64.b64encode(self.png).decode()}"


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
    axes.spines[["top", "right"]].set_visible(False)
    image = io.BytesIO()
    axes.figure.savefig(image, format="png", dpi=100)
    return ComparisonPlot(f"{name}.png", title, image.getvalue())
