"""Credit from a critic: generalised advantage estimation."""

import torch


def token_gae(
    rewards: torch.Tensor, values: torch.Tensor, mask: torch.Tensor, gamma: float, gae_lambda: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """Advantages and returns, [B, T]. Masked positions are stepped over, and get zero."""
    advantages = torch.zeros_like(values)
    next_value = next_advantage = values.new_zeros(len(values))
    for position in reversed(range(values.shape[1])):
        active, value = mask[:, position], values[:, position]
        advantage = rewards[:, position] + gamma * (next_value + gae_lambda * next_advantage) - value
        advantages[:, position] = torch.where(active, advantage, 0)
        next_value, next_advantage = (
            torch.where(active, value, next_value),
            torch.where(active, advantage, next_advantage),
        )
    return advantages, torch.where(mask, advantages + values, 0)


def step_gae(
    rewards: torch.Tensor,
    values: torch.Tensor,
    dones: torch.Tensor,
    timeout_values: torch.Tensor,
    last_values: torch.Tensor,
    gamma: float,
    gae_lambda: float,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Advantages and returns, [environments, steps], where `dones` marks each episode's last step.

    An episode that the clock ended would have gone on, so `timeout_values` has its final observation's value.
    """
    next_values = torch.where(dones, timeout_values, torch.cat([values[:, 1:], last_values[:, None]], dim=1))
    # In NumPy, whose calls are cheap enough to make one for each step.
    advantages = (rewards + gamma * next_values - values).numpy()
    carried = (~dones).numpy() * gamma * gae_lambda
    for step in reversed(range(values.shape[1] - 1)):
        advantages[:, step] += carried[:, step] * advantages[:, step + 1]
    return torch.from_numpy(advantages), torch.from_numpy(advantages) + values


def whiten(advantages: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    if (active := advantages[mask]).numel() < 2:
        return advantages
    return torch.where(mask, (advantages - active.mean()) / (active.var() + 1e-8).sqrt(), 0)


def explained_variance(values: torch.Tensor, returns: torch.Tensor) -> float | None:
    """The share of the returns' variance that a critic foresaw. None if they hardly vary."""
    variance = returns.var(correction=0).item()
    return 1 - (returns - values).var(correction=0).item() / variance if variance > 1e-8 else None
