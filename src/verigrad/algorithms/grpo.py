"""GRPO (Shao et al., 2024): an answer's advantage is how it compares with the others to the same task."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

from verigrad.algorithms.algorithm import Group
from verigrad.algorithms.policy_gradient import PolicyGradient
from verigrad.config.text_settings import TextSettings
from verigrad.config.values import Count
from verigrad.types import Episode

if TYPE_CHECKING:
    from torch import Tensor

    from verigrad.model.renderer import Renderer

_EPSILON = 1e-6


class Grpo(PolicyGradient):
    name: str = "grpo"
    divide_by_std: bool = True
    dynamic_sampling: bool = False
    max_draws: Count = 10

    @property
    def draws(self) -> int:
        return self.max_draws if self.dynamic_sampling else 1

    @property
    def advantages_cancel(self) -> bool:
        return not self.has_teacher

    def make_batch(self, groups: Sequence[Group], config: TextSettings, renderer: Renderer) -> list[Episode]:
        if self.dynamic_sampling:
            groups = list(itertools.compress(groups, self.has_signal(groups)))[: config.training.prompts_per_round]
        return super().make_batch(groups, config, renderer)

    def advantages(self, rewards: Tensor) -> Tensor:
        if len(rewards) == 1:
            mean, std = 0.0, 1.0
        elif len(rewards.unique()) == 1:
            # Subtracting the mean would leave rounding noise, which the division would blow up.
            return rewards.new_zeros(len(rewards))
        else:
            mean, std = rewards.mean().item(), rewards.std().item()
        return (rewards - mean) / (std + _EPSILON if self.divide_by_std else 1.0)

    def select(self, minibatch: Sequence[Episode]) -> Sequence[Sequence[Episode]]:
        return [[episode] for episode in minibatch if self.has_gradient(episode)]

    def has_gradient(self, episode: Episode) -> bool:
        """An episode with no advantage counts in the denominator, but needs computing only for the other terms."""
        return episode.in_loss and bool(episode.advantage or self.beta or self.entropy_coef)
