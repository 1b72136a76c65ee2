"""The attacks that a policy is scored under. Each gives a shift for every state, within the radius."""

from collections.abc import Callable

import torch

from verigrad.algorithms.adversary import pgd, robust_kl, uniform_noise
from verigrad.control.networks import ControlPolicy

STEPS = 10


def random(policy: ControlPolicy, states: torch.Tensor, radius: float, generator: torch.Generator) -> torch.Tensor:
    return uniform_noise(states.shape, radius, generator)


def critic(policy: ControlPolicy, states: torch.Tensor, radius: float, generator: torch.Generator) -> torch.Tensor:
    """Towards the state that the policy's own critic thinks worst."""
    start = uniform_noise(states.shape, radius / STEPS, generator)
    return pgd(lambda shift: -policy.value(states + shift).sum(), start, radius, STEPS, radius / STEPS)


def mad(policy: ControlPolicy, states: torch.Tensor, radius: float, generator: torch.Generator) -> torch.Tensor:
    """Maximal action difference: towards the state in which the policy acts most differently."""
    with torch.no_grad():
        clean = policy.distribution(states)

    def difference(shift: torch.Tensor) -> torch.Tensor:
        return robust_kl(clean, policy.distribution(states + shift)).per_row.sum()

    start = uniform_noise(states.shape, 1, generator).sign() * radius / STEPS
    return pgd(difference, start, radius, STEPS, radius / STEPS)


ATTACKS: dict[str, Callable[[ControlPolicy, torch.Tensor, float, torch.Generator], torch.Tensor]] = {
    "random": random,
    "critic": critic,
    "mad": mad,
}
