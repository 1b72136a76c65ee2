"""SDPO's loss: how far the student's next-token distribution is from the teacher's.

Shapes: M completion tokens, N distributions, V the vocabulary, K its compared part.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from verigrad.algorithms.losses import ratio_of, truncated_weight
from verigrad.model.logprobs import pick


@dataclass(frozen=True)
class Divergence:
    alpha: float
    top_k: int | None
    tail: bool
    sampled_token: bool
    is_clip: float | None
    tis_cap: float | None = None


class Side(NamedTuple):
    # [N, V] log-probabilities, and for each of the M tokens the row that predicts it.
    distributions: torch.Tensor
    predictors: torch.Tensor

    def at(self, columns: torch.Tensor) -> torch.Tensor:
        return pick(self.distributions, self.predictors, columns)


def distillation_loss(
    student: Side,
    teacher: Side,
    tokens: torch.Tensor,
    old_logprobs: torch.Tensor,
    divergence: Divergence,
    sampler_logprobs: torch.Tensor | None = None,
) -> torch.Tensor:
    """[M]. The teacher has no gradient."""
    logprobs = student.at(tokens[:, None])[:, 0]
    if divergence.sampled_token:
        per_token = (logprobs - teacher.at(tokens[:, None])[:, 0]).detach() * logprobs
    else:
        own, taught = _on_support(student, teacher, divergence)
        per_token = _jensen_shannon(own, taught, divergence.alpha)
    if divergence.is_clip is not None:
        per_token = per_token * ratio_of(logprobs, old_logprobs).clamp(max=divergence.is_clip).detach()
    if divergence.tis_cap is not None:
        per_token = per_token * truncated_weight(old_logprobs, sampler_logprobs, divergence.tis_cap)
    return per_token


def _on_support(student: Side, teacher: Side, divergence: Divergence) -> list[torch.Tensor]:
    """Both sides over the student's likeliest tokens, as [M, K] log-probabilities that sum to one."""
    if divergence.top_k is None:
        return [side.distributions.index_select(0, side.predictors) for side in (student, teacher)]
    size = min(divergence.top_k, student.distributions.shape[-1])
    support = student.distributions.detach().topk(size).indices[student.predictors]
    sides = []
    for selected in (student.at(support), teacher.at(support)):
        mass = selected.logsumexp(-1, keepdim=True)
        rest = (-mass.clamp(max=-1e-7).expm1()).log()
        sides.append(torch.cat([selected, rest], -1) if divergence.tail else selected - mass)
    return sides


def _jensen_shannon(student: torch.Tensor, teacher: torch.Tensor, alpha: float) -> torch.Tensor:
    # The mixture's formula tends to zero at both ends, so they are cases of their own.
    if alpha == 0:
        return _kl(teacher, student)
    if alpha == 1:
        return _kl(student, teacher)
    mixture = torch.logaddexp(student + math.log(1 - alpha), teacher + math.log(alpha))
    return (1 - alpha) * _kl(student, mixture) + alpha * _kl(teacher, mixture)


def _kl(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    return (first.exp() * (first - second)).sum(-1)
