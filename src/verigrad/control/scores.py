"""A control policy's scores on one split, clean and under attack."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np
import scipy

from verigrad.types import Row
from verigrad.util.intervals import share_with_interval
from verigrad.util.rows import group_by

ATTACKS = ("random", "critic", "mad")
CONDITIONS = ("clean", *ATTACKS)


def by_condition(rows: Sequence[Row], radius: float | None = None) -> dict[str, list[Row]]:
    """At one radius, or else at the pipeline's own, which is played first. At zero, an attack changes nothing."""
    if radius is None:
        radius = next((row["radius"] for row in rows if row["attack"] != "clean"), 0.0)
    played = group_by((row for row in rows if row["radius"] in (0, radius)), "attack")
    return {name: played.get(name, played["clean"]) for name in CONDITIONS}


def mean_returns(rows: Sequence[Row], radius: float | None = None) -> dict[str, float]:
    return {name: fmean(row["reward"] for row in own) for name, own in by_condition(rows, radius).items()}


def score_episodes(rows: Sequence[Row], radius: float | None = None) -> dict[str, Any]:
    """`accuracy` is the share of clean episodes that reach the environment's threshold, if it has one."""
    played, returns = by_condition(rows, radius), mean_returns(rows, radius)
    clean, worst = played["clean"], min(returns[name] for name in ATTACKS)
    radii = sorted({row["radius"] for row in rows})
    return {
        **share_with_interval([row["correct"] for row in clean if row["correct"] is not None]),
        "n": len(clean),
        "radius": played["mad"][0]["radius"],
        "returns": returns,
        "return_intervals": {name: _interval([row["reward"] for row in own]) for name, own in played.items()},
        "worst_return": worst,
        # It would say nothing without an attack, or of a return at or below zero.
        "robustness": worst / returns["clean"] if any(radii) and returns["clean"] > 0 else None,
        "mean_length": fmean(row["length"] for row in clean),
        "by_radius": [{"radius": each, **mean_returns(rows, each)} for each in radii],
    }


def paired_return_gain(before: Sequence[Row], after: Sequence[Row]) -> dict[str, Any]:
    """The change in clean return, over episodes that start alike."""
    earlier = {row["task_id"]: row["reward"] for row in by_condition(before)["clean"]}
    changes = [row["reward"] - earlier[row["task_id"]] for row in by_condition(after)["clean"]]
    return {"difference": fmean(changes), "n": len(changes), "interval": _interval(changes)}


def _interval(values: Sequence[float]) -> list[float] | None:
    """Student's, at 95%."""
    if len(values) < 2:
        return None
    margin = float(scipy.stats.t.ppf(0.975, len(values) - 1) * np.std(values, ddof=1) / np.sqrt(len(values)))
    return [fmean(values) - margin, fmean(values) + margin]
