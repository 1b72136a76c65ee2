"""A round's optimiser steps, whatever is trained."""

from collections.abc import Iterable, Sequence
from statistics import fmean

import torch

from verigrad.algorithms.schedule import learning_rate_factor
from verigrad.algorithms.steps import Stats
from verigrad.config.schema import Pipeline
from verigrad.types import Row
from verigrad.util.errors import DivergedError


def take_steps(
    optimizer: torch.optim.Optimizer, gradients: Iterable[Stats | None], config: Pipeline, done: int, per_round: int
) -> list[Stats]:
    """Each of `gradients` has left its gradient in the weights, or is None and is skipped. `done` counts rounds."""
    training, (group,), applied = config.training, optimizer.param_groups, []
    for update, stats in enumerate(gradients, start=done * per_round):
        if stats is None:
            continue
        norm = torch.nn.utils.clip_grad_norm_(group["params"], training.max_grad_norm, foreach=True)
        if not norm.isfinite():
            raise DivergedError("the gradient")
        group["lr"] = training.learning_rate * learning_rate_factor(
            update, config.planned_rounds * per_round, training.warmup_updates, training.decay_fraction
        )
        optimizer.step()
        applied.append({**stats, "grad_norm": norm.item(), "learning_rate": group["lr"]})
    return applied


def summarise(applied: Sequence[Stats], config: Pipeline) -> Row:
    """Means over the steps, as a row of the `update` table."""
    names = {name for stats in applied for name in stats}
    return {
        **{name: fmean(stats[name] for stats in applied if name in stats) for name in names},
        # Only before the first update are the sampler and the trainer the same policy.
        "logprob_gap": applied[0].get("logprob_gap") if applied else None,
        "updates": len(applied),
        "horizon": config.rounds if config.follows_run_length else None,
    }
