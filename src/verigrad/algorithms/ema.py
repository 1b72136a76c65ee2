"""An exponential moving average of the trained weights."""

from verigrad.types import Weights


def ema_update(average: Weights, current: Weights, tau: float) -> Weights:
    """Keeps the dtype of `average`. In bfloat16, a small `tau` would round every update away."""
    return {name: value.lerp(current[name].to(value), tau) for name, value in average.items()}
