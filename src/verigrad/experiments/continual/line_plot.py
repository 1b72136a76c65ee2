"""The plot of a line of generations."""

from collections.abc import Sequence
from typing import Any

from matplotlib.ticker import MaxNLocator, PercentFormatter

from verigrad.experiments.continual.line import Counts, Event
from verigrad.report.plots import as_url, new_axes
from verigrad.report.view import Plot

_MARKERS = {"promoted": ("^", "#15703a"), "undecided": ("o", "#c2570c"), "refused": ("x", "#b91c1c")}


def draw_line(events: Sequence[Event]) -> Plot | None:
    """Plot hold-out accuracy by generation. There is no plot until a generation has been tested."""
    scored = [(event, event.holdout) for event in events if event.holdout and event.outcome in _MARKERS]
    if not scored:
        return None
    axes = new_axes(7.2, 3.6)
    numbers = [event.generation for event, _ in scored]
    starting = [(counts.starting or 0) / counts.tasks for _, counts in scored]
    in_service = [_in_service(event, counts) / counts.tasks for event, counts in scored]
    axes.plot(numbers, starting, color="#6b7280", ls=":", marker=".", label="starting policy")
    axes.plot(numbers, in_service, color="#2563a8", marker=".", label="incumbent afterwards")
    for outcome, (marker, colour) in _MARKERS.items():
        points = [(e.generation, counts.candidate / counts.tasks) for e, counts in scored if e.outcome == outcome]
        if points:
            style: dict[str, Any] = {"marker": marker, "color": colour, "fillstyle": "none", "ls": ""}
            axes.plot(*zip(*points, strict=True), label=f"candidate, {outcome}", **style)
    axes.set(
        xlabel="generation", ylabel="hold-out accuracy", ylim=(-0.03, 1.03), xlim=(numbers[0] - 0.5, numbers[-1] + 0.5)
    )
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    caption = (
        f"At each generation, all three policies answered the same hold-out tasks: {scored[0][1].tasks:,} at first, "
        f"and {scored[-1][1].tasks:,} now. Those change with the files, so read the gaps between the policies."
    )
    return Plot("The line", caption, as_url(axes, "png"))


def _in_service(event: Event, counts: Counts) -> int:
    return counts.candidate if event.outcome == "promoted" else counts.incumbent
