"""A control policy's scores on one split, clean and under attack, and what a run's scores say in words."""

from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

import numpy as np
import scipy

from verigrad.types import Finding, Row
from verigrad.util.intervals import share_with_interval
from verigrad.util.rows import group_by

ATTACKS = ("random", "critic", "mad")
# Of the way from the first validation return to the highest.
_LARGE_FALL = 0.25
_UNSHAKEN = 0.98


def by_condition(rows: Sequence[Row], radius: float | None = None) -> dict[str, list[Row]]:
    """At one radius, or else at the pipeline's own, which is played first. At zero, an attack changes nothing."""
    if radius is None:
        radius = next((row["radius"] for row in rows if row["attack"] != "clean"), 0.0)
    played = group_by((row for row in rows if row["radius"] in (0, radius)), "attack")
    return {name: played.get(name, played["clean"]) for name in ("clean", *ATTACKS)}


def mean_returns(rows: Sequence[Row], radius: float | None = None) -> dict[str, float]:
    return {name: fmean(row["reward"] for row in own) for name, own in by_condition(rows, radius).items()}


def score_episodes(rows: Sequence[Row]) -> dict[str, Any]:
    """`accuracy` is the share of clean episodes that reach the environment's threshold, if it has one."""
    played, returns = by_condition(rows), mean_returns(rows)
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


def direction_of(gain: dict[str, Any]) -> int:
    low, high = gain["interval"] or (0, 0)
    return int(low > 0) - int(high < 0)


def is_unshaken(scores: dict[str, Any]) -> bool:
    return bool((scores["robustness"] or 0) >= _UNSHAKEN)


def diagnose_control(curves: Sequence[Row], final: dict[str, Any], gain: dict[str, Any]) -> Iterator[Finding]:
    """`curves` has each round's metrics, from a row for round 0."""
    change = f"The clean return changed by {gain['difference']:+,.1f} over {gain['n']} hold-out episodes."
    if direction_of(gain) > 0:
        yield Finding("learned", "The policy learned.", change, alarm=False)
    elif not any(row["episodes"] for row in curves[1:]):
        advice = "Raise rounds or sampler.n_steps, or lower sampler.n_envs."
        yield Finding("no_episode", "No training episode reached its end.", change, advice)
    else:
        headline = "The policy got worse." if direction_of(gain) else "The policy did not clearly learn."
        yield Finding("no_gain", headline, change, "Raise rounds or evaluation.size, or change the learning rate.")

    validated = {row["round"]: row["validation_return"] for row in curves if row["validation_return"] is not None}
    first, *_, last = validated.values()
    peak = max(validated, key=validated.__getitem__)
    if peak and validated[peak] - last > _LARGE_FALL * (validated[peak] - first) > 0:
        evidence = f"On validation it was {validated[peak]:,.1f} after round {peak}, and {last:,.1f} at the end."
        yield Finding("collapse", "The return fell from its peak.", evidence, "Use best/, or training.decay_fraction.")

    if final["radius"] and direction_of(gain) > 0 and is_unshaken(final):
        evidence = f"At a radius of {final['radius']:g}, the worst one leaves {final['robustness']:.0%} of the return."
        advice = "Plain PPO may do as well here. A comparison, or a larger evaluation.epsilon, would tell."
        yield Finding("unshaken", "No attack hurts this policy.", evidence, advice, alarm=False)
