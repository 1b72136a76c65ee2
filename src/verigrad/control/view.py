"""A control run as curves, rows and sentences."""

import itertools
import json
from collections.abc import Sequence
from typing import Any

from verigrad.control.scores import ATTACKS, direction_of
from verigrad.control.settings import ControlPipeline
from verigrad.report.view import Account, Card, Curve, ImageFormat, Plot, RolloutFilter, Summary, View, policy_headings
from verigrad.store.parquet import read_whole_table
from verigrad.store.run_folder import RunFolder
from verigrad.types import Row
from verigrad.util.errors import InputError

LABELS = {"clean": "Clean", "random": "Random noise", "critic": "Critic attack", "mad": "MAD attack"}


def amount(value: float | None, sign: str = "") -> str:
    """Write a return: a large one as a whole number, and a small one with decimals."""
    if value is None:
        return "-"
    return format(value, f"{sign},.{0 if abs(value) >= 100 else 1 if abs(value) >= 1 else 3 if value else 0}f")


def with_interval(value: float, interval: Sequence[float] | None, sign: str = "") -> str:
    bounds = f" ({amount(interval[0], sign)} to {amount(interval[1], sign)})" if interval else ""
    return amount(value, sign) + bounds


def ratio(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}"


class ControlView(View[ControlPipeline]):
    template = "control/page.html.jinja"
    product = "Policy"
    validation_score = "validation_return"
    format_score = staticmethod(amount)
    curves = (
        Curve(
            "Return",
            "Training actions are sampled, and validation takes the likeliest.",
            {"mean_reward": "training", "validation_return": "validation", "validation_worst_return": "worst attack"},
        ),
        Curve("Robustness", "On validation, the worst attacked return over the clean one.", {"eval/robustness": ""}),
        Curve("Length", "Mean steps in a training episode.", {"mean_length": ""}),
        Curve("Entropy", "Nats a step. It falls as the policy grows sure of its actions.", {"entropy": ""}),
        Curve("Clipped steps", "Those whose probability moved past the clip.", {"clip_fraction": ""}, is_share=True),
    )

    def account(self, summary: Summary) -> Account:
        columns = {heading: _cells(summary[name]) for name, heading in policy_headings(summary).items()}
        rows = [
            {"Hold-out return": label} | {heading: cells[label] for heading, cells in columns.items()}
            for label in columns["Before"]
        ]
        clean = {name: summary[name]["returns"]["clean"] for name in ("baseline", "final", "best")}
        return Account(_conclusion(summary), rows, clean | {"worst_attacked": summary["final"]["worst_return"]})

    def page_context(self, folder: RunFolder, summary: Summary, metrics: Sequence[Row]) -> dict[str, Any]:
        return {"by_radius": _draw_by_radius(summary, "svg")}

    def card(self, folder: RunFolder, summary: Summary) -> Card:
        return Card("robustness", "Return against the attack's radius", _draw_by_radius(summary, "png").markdown)

    def print_rollouts(self, folder: RunFolder, wanted: RolloutFilter, *, as_json: bool) -> None:
        if wanted.families or wanted.verdicts:
            raise InputError(f"{folder.path}: has episodes, which have no family or verdict. Use --round and --limit.")
        stored = read_whole_table(folder, "verdicts").to_pylist()
        episodes = (row for row in stored if not wanted.rounds or row["round"] in wanted.rounds)
        for row in itertools.islice(episodes, wanted.limit):
            print(json.dumps(row) if as_json else _episode_line(row))


def _cells(scores: Summary) -> dict[str, str]:
    returns, intervals = scores["returns"], scores["return_intervals"]
    return {
        **{label: with_interval(returns[name], intervals[name]) for name, label in LABELS.items()},
        "Worst attacked": amount(scores["worst_return"]),
        "Worst over clean": ratio(scores["robustness"]),
        "Steps an episode": amount(scores["mean_length"]),
        **({} if scores["accuracy"] is None else {"Solved": f"{scores['accuracy']:.0%}"}),
    }


def _conclusion(summary: Summary) -> str:
    before, after = summary["baseline"], summary["final"]
    change = (
        f"The clean return went from {amount(before['returns']['clean'])} to {amount(after['returns']['clean'])} "
        f"over {after['n']:,} hold-out episodes"
    )
    verdict = ("no clear difference", "a clear gain", "a clear loss")[direction_of(summary["gain"])]
    worst = LABELS[min(ATTACKS, key=after["returns"].get)]
    attacked = f" At a radius of {after['radius']:g}, the worst ({worst}) leaves {amount(after['worst_return'])}."
    return f"{change}, which is {verdict}.{attacked if after['radius'] else ''}"


def _episode_line(row: Row) -> str:
    place = f"Round {row['round']}, copy {row['group']}, episode {row['episode']}"
    end = "it ended" if row["terminated"] else "its time ran out"
    return f"{place}: {row['reward']:,.1f} in {row['length']:,} steps, until {end}"


def _draw_by_radius(summary: Summary, form: ImageFormat) -> Plot:
    from verigrad.report.plots import COLOURS, as_url, new_axes

    axes = new_axes(6, 3.2)
    points = summary["final"]["by_radius"]
    radii = [point["radius"] for point in points]
    for attack, colour, marker in zip(ATTACKS, COLOURS, "os^", strict=True):
        axes.plot(radii, [point[attack] for point in points], marker=marker, color=colour, label=LABELS[attack])
    axes.axhline(summary["baseline"]["returns"]["clean"], color="#9ca3af", ls=":", label="Untrained, clean")
    axes.legend(frameon=False)
    axes.set(xlabel="radius", ylabel="return")
    return Plot("Return against radius", "The last policy's mean on the hold-out episodes.", as_url(axes, form))
