"""The gradient of one optimiser step of SDPO, alone or blended with GRPO's."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

from verigrad.algorithms.distillation import Divergence, Side, distillation_loss
from verigrad.algorithms.gradient import Objective, PolicyTerms
from verigrad.algorithms.steps import Experience, Stats, aggregation_over, each_own_piece, pieces_of
from verigrad.model.logprobs import Chunk, Exchange, Predictions, tempered
from verigrad.model.policy import Policy
from verigrad.types import AggregationMode, Weights


@dataclass(frozen=True)
class Distillation:
    divergence: Divergence
    aggregation: AggregationMode
    # The rest of the loss is GRPO's.
    weight: float
    teacher: Weights
    # For a trust region: the share of the teacher's logits that are the student's own on the reprompt.
    student_share: float = 0.0


def accumulate_sdpo_gradient(
    policy: Policy,
    reference: Weights,
    step: Sequence[Experience],
    objective: Objective,
    distillation: Distillation,
    micro_batch_tokens: int,
) -> Stats | None:
    """None means that no row has a teacher, or in a blend an advantage."""
    weight, is_blend = distillation.weight, distillation.weight < 1
    active = [row for row in step if _is_taught(row) or (is_blend and objective.has_gradient_from(row))]
    if not active:
        return None
    terms = PolicyTerms(objective, step)
    lengths = [len(row.exchange.completion_ids) * _is_taught(row) for row in step]
    aggregate = aggregation_over(distillation.aggregation, lengths, objective.max_length)
    token_mean = aggregation_over("token_mean", lengths)

    has_entropy = is_blend and bool(objective.entropy_coef)

    def add_piece(piece: list[int], exchanges: list[Exchange]) -> None:
        rows = [active[index] for index in piece]
        reference_logprobs = terms.reference_logprobs(policy, reference, rows) if is_blend else None
        teacher = _Teacher(policy, rows, distillation, objective.temperature, micro_batch_tokens)
        student = policy.predict(exchanges)
        compare = partial(teacher.compare, entropy=has_entropy)
        per_token, gaps, *scored = student.in_chunks(objective.temperature, compare, by_token=True)

        scores, mask = student.as_scores(scored), student.by_row(teacher.predictors >= 0)
        distilled = aggregate(student.by_row(per_token), mask)
        loss = weight * distilled
        if is_blend:
            loss = loss + (1 - weight) * terms.loss(rows, scores, reference_logprobs)
        if mask.any():
            terms.stats["distill_loss"] += distilled.item()
            terms.stats["teacher_gap"] += token_mean(student.by_row(gaps), mask).item()
        terms.backward(loss, rows, scores.logprobs)

    each_own_piece(policy, [row.exchange for row in active], micro_batch_tokens, add_piece)
    return dict(terms.stats)


def _is_taught(row: Experience) -> bool:
    return row.in_loss and row.teacher_prompt_ids is not None


class _Teacher:
    """What the teacher makes of a micro-batch's completions after their reprompts."""

    @torch.no_grad()
    def __init__(
        self, policy: Policy, rows: Sequence[Experience], distillation: Distillation, temperature: float, budget: int
    ) -> None:
        self._distillation, self._temperature, device = distillation, temperature, policy.model.device
        taught = [index for index, row in enumerate(rows) if _is_taught(row)]
        reprompted = [Exchange(rows[i].teacher_prompt_ids or (), rows[i].exchange.completion_ids) for i in taught]
        predictors = [torch.full((len(row.exchange.completion_ids),), -1, device=device) for row in rows]
        teachers: list[Predictions] = []
        students: list[Predictions] = []
        # Reprompts differ from row to row, so they have pieces of their own.
        for piece, exchanges in pieces_of(policy, reprompted, budget):
            with policy.using(distillation.teacher):
                found = policy.predict(exchanges)
            numbers = found.predictors + sum(len(each.features) for each in teachers)
            for index, of_row in zip(piece, numbers.split(found.lengths), strict=True):
                predictors[taught[index]] = of_row
            teachers.append(found)
            if distillation.student_share:
                students.append(policy.predict(exchanges))
        self._sources = [
            replace(parts[0], features=torch.cat([each.features for each in parts]))
            for parts in (teachers, students)
            if parts
        ]
        # [M] each, over the student's tokens. -1 is a token that has no teacher.
        self.predictors = torch.cat(predictors)
        self._old = torch.tensor([value for row in rows for value in row.old_logprobs], device=device)
        sampled = [value for row in rows for value in row.sampler_logprobs or row.old_logprobs]
        self._sampled = torch.tensor(sampled, device=device)

    def compare(self, chunk: Chunk, *, entropy: bool) -> list[torch.Tensor]:
        """Each token's loss, how far apart the two sides' log-probabilities of it are, and the student's scores."""
        scores, kept = chunk.scores(entropy=entropy), self.predictors[chunk.members] >= 0
        zeros = torch.zeros_like(scores[0])
        if not kept.any():
            return [zeros, zeros, *scores]
        members, tokens = chunk.members[kept], chunk.tokens[kept]
        own, teacher = Side(chunk.distributions, chunk.predictors[kept]), self._side(members)
        divergence = self._distillation.divergence
        losses = distillation_loss(own, teacher, tokens, self._old[members], divergence, self._sampled[members])
        gaps = (teacher.at(tokens[:, None])[:, 0] - scores[0].detach()[kept]).abs()
        return [zeros.masked_scatter(kept, losses), zeros.masked_scatter(kept, gaps), *scores]

    @torch.no_grad()
    def _side(self, members: torch.Tensor) -> Side:
        rows, predictors = self.predictors[members].unique(return_inverse=True)
        logits, *own = (source.logits(rows) for source in self._sources)
        if own:
            logits.lerp_(own[0], self._distillation.student_share)
        return Side(tempered(logits, self._temperature), predictors)
