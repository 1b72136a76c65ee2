"""The attack and the penalty of SA-PPO (Zhang et al., 2020), for any policy that has a gradient for its input."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.distributions import Distribution, kl_divergence

MONTE_CARLO_DRAWS = 64


class RobustKl(NamedTuple):
    per_row: torch.Tensor
    method: str

    @property
    def mean(self) -> torch.Tensor:
        """Zero for no rows."""
        return self.per_row.sum() / max(self.per_row.numel(), 1)


def robust_kl(clean: Distribution, perturbed: Distribution, seed: int = 0) -> RobustKl:
    """KL(clean || perturbed). The caller makes `clean` without a gradient. `seed` is for an estimate's draws."""
    if not clean.batch_shape.numel():
        return RobustKl(torch.zeros(clean.batch_shape), "analytic")
    try:
        return RobustKl(kl_divergence(clean, perturbed), "analytic")
    except NotImplementedError:
        # A distribution takes no generator.
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            actions = clean.sample(torch.Size([MONTE_CARLO_DRAWS]))
        return RobustKl((clean.log_prob(actions) - perturbed.log_prob(actions)).mean(0), "monte_carlo")


def uniform_noise(shape: tuple[int, ...], radius: float, generator: torch.Generator) -> torch.Tensor:
    return radius * (2 * torch.rand(shape, generator=generator) - 1)


def pgd(
    objective: Callable[[torch.Tensor], torch.Tensor], start: torch.Tensor, radius: float, steps: int, step: float
) -> torch.Tensor:
    """A shift within `radius` that raises the objective. No weight's gradient is touched.

    `start` should be random: the KL's gradient is zero where the shift is.
    """
    return climb(lambda shift: torch.autograd.grad(objective(shift), shift)[0], start, radius, steps, step)


def climb(
    gradient_at: Callable[[torch.Tensor], torch.Tensor], start: torch.Tensor, radius: float, steps: int, step: float
) -> torch.Tensor:
    """The same, for a gradient that is added up over micro-batches."""
    shift = start.detach()
    for _ in range(steps if radius and shift.numel() else 0):
        with torch.enable_grad():
            gradient = gradient_at(shift.requires_grad_())
        shift = (shift.detach() + step * gradient.sign()).clamp(-radius, radius)
    return shift
