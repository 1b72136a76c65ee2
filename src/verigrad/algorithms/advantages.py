"""Credit: how much better a completion did than the others for its prompt."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

import torch


def group_advantages(
    rewards: torch.Tensor, group_ids: Sequence[Hashable], *, divide_by_std: bool = True, epsilon: float = 1e-6
) -> torch.Tensor:
    """[B]. A NaN reward is missing: it stays out of its group's baseline, and its advantage is zero."""
    members = defaultdict(list)
    for row, group in enumerate(group_ids):
        members[group].append(row)
    advantages = torch.zeros_like(rewards)
    for rows in members.values():
        scored = [row for row in rows if not rewards[row].isnan()]
        values = rewards[scored]
        if len(rows) == 1:
            mean, std = 0.0, 1.0
        elif len(values.unique()) < 2:
            # Subtracting the mean would leave rounding noise, which the division would blow up.
            continue
        else:
            mean, std = values.mean().item(), values.std().item()
        advantages[scored] = (values - mean) / (std + epsilon if divide_by_std else 1.0)
    return advantages
