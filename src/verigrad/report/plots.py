"""The training curves, each as an image."""

import base64
import io
import itertools
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from verigrad.report.markdown import escape
from verigrad.report.view import Curve, View
from verigrad.types import Row


class Plot(NamedTuple):
    title: str
    caption: str
    data_url: str

    @property
    def markdown(self) -> str:
        title = escape(self.title)
        return f"### {title}\n\n{escape(self.caption)}\n\n![{title}]({self.data_url})"


COLOURS = ("#2563a8", "#c2570c", "#15703a")
ImageFormat = Literal["svg", "png"]


def draw_curves(view: View[Any], metrics: Sequence[Row], form: ImageFormat = "svg") -> list[Plot]:
    """Draw the kind's main curve, and every other that some round has a value for."""
    known = {column for row in metrics for column, value in row.items() if value is not None}
    main, *others = view.curves()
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
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color="#e5e7eb")
    image = io.BytesIO()
    # A fixed salt and no date, so that the same run gives the same bytes.
    with matplotlib.rc_context({"svg.hashsalt": "verigrad"}):
        axes.figure.savefig(image, format=form, dpi=110, metadata={"Date": None})
    return f"data:image/{'svg+xml' if form == 'svg' else form};base64,{base64.b64encode(image.getvalue()).decode()}"
