"""The per-token terms of the policy's loss. GRPO, DAPO and PPO are settings of the same ones."""

from typing import NamedTuple

import torch

_MAX_LOG_RATIO = 20.0


class ClippedLoss(NamedTuple):
    per_token: torch.Tensor
    clipped: torch.Tensor


def ratio_of(logprobs: torch.Tensor, other_logprobs: torch.Tensor) -> torch.Tensor:
    return (logprobs - other_logprobs).clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO).exp()


def policy_loss(
    logprobs: torch.Tensor,
    old_logprobs: torch.Tensor,
    advantages: torch.Tensor,
    *,
    eps_low: float,
    eps_high: float,
    dual_clip: float | None = None,
    sampler_logprobs: torch.Tensor | None = None,
    tis_cap: float | None = None,
) -> ClippedLoss:
    """The clipped surrogate. With `tis_cap`, truncated importance weights correct for an inexact sampler."""
    ratio = ratio_of(logprobs, old_logprobs)
    free = -advantages * ratio
    limited = -advantages * ratio.clamp(1 - eps_low, 1 + eps_high)
    per_token = torch.maximum(free, limited)
    if dual_clip is not None:
        per_token = torch.where(advantages < 0, torch.minimum(per_token, -advantages * dual_clip), per_token)
    if tis_cap is not None:
        per_token = per_token * truncated_weight(old_logprobs, sampler_logprobs, tis_cap)
    return ClippedLoss(per_token, limited > free)


def truncated_weight(old_logprobs: torch.Tensor, sampler_logprobs: torch.Tensor | None, cap: float) -> torch.Tensor:
    if sampler_logprobs is None:
        raise ValueError("tis_cap needs sampler_logprobs")
    return ratio_of(old_logprobs, sampler_logprobs).clamp(max=cap).detach()


def kl_k3(logprobs: torch.Tensor, reference_logprobs: torch.Tensor) -> torch.Tensor:
    """An estimate of KL(policy || reference) from the sampled token that is never negative."""
    log_ratio = (reference_logprobs - logprobs).clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)
    return (log_ratio.exp() - log_ratio - 1).clamp(-10, 10)
