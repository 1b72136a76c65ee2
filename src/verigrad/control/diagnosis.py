"""What a control run's figures say, in words."""

from collections.abc import Iterator, Sequence
from typing import Any

from verigrad.types import Finding, Row

# Of the way from the first validation return to the highest.
_LARGE_FALL = 0.25
_UNSHAKEN = 0.98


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
