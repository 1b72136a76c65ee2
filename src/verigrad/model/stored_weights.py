"""Fit weights that release 0.1.0 stored to today's policy, which then computes what they did.

That release took Qwen3.5 out of its multimodal wrapper, adapted Gemma 3's vision tower, and left a hybrid model's
linear attention without an adapter.
"""

from collections.abc import Collection

from verigrad.types import Weights

_WRAPPER = ".language_model."


def renamed(stored: Weights, names: Collection[str]) -> Weights:
    """With the names that they have inside a wrapper, if the policy's do."""
    inside = {name.replace(_WRAPPER, "."): name for name in names}
    return {inside.get(name, name): value for name, value in stored.items()}


def without_idle_layers(stored: Weights, names: Collection[str]) -> Weights:
    """Leave out the adapters that the policy lacks and that never learned, as those of a tower cannot."""

    def is_idle(name: str) -> bool:
        second_half = stored.get(name.replace(".lora_A.", ".lora_B."))
        return ".lora_" in name and second_half is not None and not second_half.any()

    return {name: value for name, value in stored.items() if name in names or not is_idle(name)}


def fitted_checkpoint(tensors: dict[str, Weights], untrained: Weights) -> dict[str, Weights]:
    """A layer that the checkpoint lacks starts untrained, and with no history in the optimiser."""
    fitted = {part: renamed(weights, untrained) for part, weights in tensors.items()}
    for part in fitted.keys() & {"policy", "best", "ema", "reference"}:
        added = {name: value.clone() for name, value in untrained.items() if name not in fitted[part]}
        fitted[part] = without_idle_layers(fitted[part], untrained) | added
    return fitted
