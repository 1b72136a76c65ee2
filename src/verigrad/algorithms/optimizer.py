"""AdamW with clipping and a schedule for its learning rate, whatever is trained."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import torch

from verigrad.algorithms.whitening import Whitening
from verigrad.config.schema import Optimiser, Pipeline
from verigrad.types import Row, Stats, Weights
from verigrad.util.errors import DivergedError

_ADAM_STATE = ("step", "exp_avg", "exp_avg_sq")


class Optimizer:
    def __init__(self, parameters: dict[str, torch.nn.Parameter], settings: Optimiser, **options: Any) -> None:
        self.parameters, self._settings = parameters, settings
        betas = settings.adam_beta1, settings.adam_beta2
        self._adam = torch.optim.AdamW(parameters.values(), betas=betas, weight_decay=settings.weight_decay, **options)
        # A weight that has one is a matrix times it, and Adam steps that matrix.
        self.whitenings: dict[str, Whitening] = {}

    def zero_grad(self) -> None:
        self._adam.zero_grad()

    @torch.no_grad()
    def step(self, update: int, total: int) -> Stats:
        """Clip the gradient, and take the update that has this number among the phase's `total`."""
        settings, (group,) = self._settings, self._adam.param_groups
        whitened = [(self.parameters[name], whiten) for name, whiten in self.whitenings.items()]
        for weight, whiten in whitened:
            weight.grad = None if weight.grad is None else whiten(weight.grad)
        norm = torch.nn.utils.clip_grad_norm_(group["params"], settings.max_grad_norm, foreach=True)
        if not norm.isfinite():
            raise DivergedError("the gradient")
        factor = learning_rate_factor(update, total, settings.warmup_updates, settings.decay_fraction)
        group["lr"] = settings.learning_rate * factor
        starts = [weight.clone() for weight, _ in whitened]
        self._adam.step()
        for (weight, whiten), start in zip(whitened, starts, strict=True):
            weight.copy_(start + whiten(weight - start))
        return {"grad_norm": norm.item(), "learning_rate": group["lr"]}

    def checkpoint(self) -> dict[str, Weights]:
        """The trained weights, and Adam's state for each."""
        state, named = self._adam.state, self.parameters.items()
        parts = {part: {name: state[each][part] for name, each in named if each in state} for part in _ADAM_STATE}
        for part in Whitening._fields:
            parts[part] = {name: getattr(each, part).clone() for name, each in self.whitenings.items()}
        return {"policy": {name: each.detach().float() for name, each in named}, **parts}

    @torch.no_grad()
    def restore(self, tensors: dict[str, Weights]) -> None:
        state = {}
        for index, (name, parameter) in enumerate(self.parameters.items()):
            parameter.copy_(tensors["policy"][name])
            if name in tensors.get("step", {}):
                state[index] = {part: tensors[part][name] for part in _ADAM_STATE}
        self.whitenings = {
            name: Whitening(*(tensors[part][name].to(self.parameters[name].device) for part in Whitening._fields))
            for name in tensors.get("directions", {})
        }
        self._adam.load_state_dict({**self._adam.state_dict(), "state": state})


def learning_rate_factor(update: int, total: int, warmup: int, decay_fraction: float) -> float:
    """A linear rise over `warmup` updates, and a linear fall over the last `decay_fraction` of them.

    `update` counts from zero. Neither end reaches zero, so no update is wasted.
    """
    rise = (update + 1) / warmup if warmup else 1.0
    fall = (total - update) / (total * decay_fraction) if decay_fraction else 1.0
    return min(1.0, rise, fall)


def summarise(steps: Sequence[Stats], config: Pipeline) -> Row:
    """Means over a round's optimiser steps, as a row of the `update` table."""
    names = sorted({name for stats in steps for name in stats})
    return {
        **{name: fmean(stats[name] for stats in steps if name in stats) for name in names},
        # Only before the first update are the sampler and the trainer the same policy.
        "logprob_gap": steps[0].get("logprob_gap") if steps else None,
        "updates": len(steps),
        "horizon": config.rounds if config.follows_run_length else None,
    }
