"""The learning rate's course over a run."""


def learning_rate_factor(update: int, total: int, warmup: int, decay_fraction: float) -> float:
    """A linear rise over `warmup` updates, and a linear fall over the last `decay_fraction` of them.

    `update` counts from zero. Neither end reaches zero, so no update is wasted.
    """
    rise = (update + 1) / warmup if warmup else 1.0
    fall = (total - update) / (total * decay_fraction) if decay_fraction else 1.0
    return min(1.0, rise, fall)
