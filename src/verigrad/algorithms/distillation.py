"""SDPO's loss: how far the student's next-token distribution is from the teacher's.

Shapes: M completion tokens, N distributions, V the vocabulary, K its compared part.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from verigrad.algorithms.batch import MicroBatch
from verigrad.algorithms.losses import ratio_of
from verigrad.model.logprobs import Chunk, Predictions, pick, tempered
from verigrad.model.micro_batches import micro_batches_for
from verigrad.model.tensors import on_device
from verigrad.types import Weights


class Divergence(NamedTuple):
    alpha: float
    top_k: int | None
    tail: bool
    sampled_token: bool
    is_clip: float | None


class Side(NamedTuple):
    # [N, V] log-probabilities, and for each of the M tokens the row that predicts it.
    distributions: torch.Tensor
    predictors: torch.Tensor

    def at(self, columns: torch.Tensor) -> torch.Tensor:
        return pick(self.distributions, self.predictors, columns)


class Teacher:
    """What the teacher makes of a micro-batch's completions after their reprompts."""

    @torch.no_grad()
    def __init__(self, batch: MicroBatch, weights: Weights, student_share: float, divergence: Divergence) -> None:
        """In a trust region, `student_share` of the teacher's logits are the student's own on the reprompt."""
        policy, episodes = batch.round.policy, batch.episodes
        self._student_share, self._divergence, self._temperature = student_share, divergence, batch.temperature
        taught = [row for row, episode in enumerate(episodes) if episode.teacher_prompt_ids is not None]
        reprompted = [
            episodes[row].exchange._replace(prompt_ids=episodes[row].teacher_prompt_ids or ()) for row in taught
        ]
        predictors = [torch.full((len(each.own_ids),), -1) for each in episodes]
        teachers: list[Predictions] = []
        students: list[Predictions] = []
        # Reprompts differ from row to row, so they have micro-batches of their own.
        for members in micro_batches_for(policy, reprompted, batch.token_budget):
            exchanges = [reprompted[member] for member in members]
            with policy.using(weights):
                found = policy.predict(exchanges)
            numbers = found.predictors.cpu() + sum(len(each.features) for each in teachers)
            for member, of_row in zip(members, numbers.split(found.lengths), strict=True):
                predictors[taught[member]] = of_row
            teachers.append(found)
            if student_share:
                students.append(policy.predict(exchanges))
        self._sources = [_joined(parts) for parts in (teachers, students) if parts]
        # [M] each, over the student's tokens. -1 is a token that has no teacher. The host keeps these.
        self.predictors = torch.cat(predictors)
        self._old_logprobs = batch.old_logprobs[batch.mask]

    def compare(self, chunk: Chunk, *, entropy: bool) -> list[torch.Tensor]:
        """Each token's loss, how far apart the two sides' log-probabilities of it are, and the student's scores."""
        scores, rows = chunk.scores(entropy=entropy), self.predictors[chunk.members_on_host]
        zeros, taught = torch.zeros_like(scores[0]), (rows >= 0).nonzero()[:, 0]
        if not len(taught):
            return [zeros, zeros, *scores]
        kept = on_device(taught, zeros.device)
        tokens, old_logprobs = chunk.tokens[kept], self._old_logprobs[chunk.members[kept]]
        student, teacher = Side(chunk.distributions, chunk.predictors[kept]), self._side(rows[taught], zeros.device)
        losses = distillation_loss(student, teacher, tokens, old_logprobs, self._divergence)
        gaps = (teacher.at(tokens[:, None])[:, 0] - scores[0].detach()[kept]).abs()
        return [zeros.index_copy(0, kept, losses), zeros.index_copy(0, kept, gaps), *scores]

    @torch.no_grad()
    def _side(self, of_tokens: torch.Tensor, device: torch.device) -> Side:
        rows, predictors = (on_device(each, device) for each in of_tokens.unique(return_inverse=True))
        logits, *own = (source.logits(rows) for source in self._sources)
        if own:
            logits.lerp_(own[0], self._student_share)
        return Side(tempered(logits, self._temperature), predictors)


def _joined(parts: Sequence[Predictions]) -> Predictions:
    return replace(parts[0], features=torch.cat([each.features for each in parts]))


def distillation_loss(
    student: Side, teacher: Side, tokens: torch.Tensor, old_logprobs: torch.Tensor, divergence: Divergence
) -> torch.Tensor:
    """[M]. The teacher has no gradient."""
    logprobs = student.at(tokens[:, None])[:, 0]
    if divergence.sampled_token:
        per_token = (logprobs - teacher.at(tokens[:, None])[:, 0]).detach() * logprobs
    else:
        own, taught = _on_support(student, teacher, divergence)
        per_token = _jensen_shannon(own, taught, divergence.alpha)
    if divergence.is_clip is not None:
        per_token = per_token * ratio_of(logprobs - old_logprobs).clamp(max=divergence.is_clip).detach()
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
