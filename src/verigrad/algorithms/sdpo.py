"""SDPO: the policy learns from a teacher, which is the policy itself, shown a peer's right answer or feedback."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, ClassVar, Literal, Self

from pydantic import model_validator

from verigrad.algorithms.algorithm import Group, Hinted, rewards_differ
from verigrad.algorithms.batch import MicroBatch
from verigrad.algorithms.grpo import Grpo
from verigrad.algorithms.reprompt import (
    Hints,
    Reprompt,
    correction,
    hints_for,
    is_success,
    solved_failures,
    teacher_prompt,
)
from verigrad.config.text_settings import TextSettings
from verigrad.config.values import Count, Fraction, Positive
from verigrad.types import AggregationMode, Episode, Metric, Stats

if TYPE_CHECKING:
    from torch import Tensor

    from verigrad.model.renderer import Renderer

_IF_IT_DOES_NOT_HELP = {
    "a solution": "Turn on algorithm.reprompt.in_examples, reword its templates, or use GRPO or a larger model.",
    "feedback": "Show how it is used with algorithm.reprompt.examples or own_examples, reword feedback_template, "
    "or turn off use_feedback.",
}


class Sdpo(Grpo):
    name: str = "sdpo"
    # The rest of the loss is GRPO's.
    weight: Fraction = 1.0
    # As in SRPO (arXiv 2604.02288): each answer goes to one part of the blend.
    routed: bool = False
    teacher: Literal["ema", "frozen", "trust_region"] = "ema"
    alpha: Fraction = 0.5
    top_k: Count | None = 100
    tail: bool = True
    sampled_token: bool = False
    is_clip: Positive | None = 2.0
    distill_aggregation: AggregationMode = "token_mean"
    reprompt: Reprompt = Reprompt()
    # Not a setting here: the teacher would not see the attack.
    robustness: ClassVar[None] = None  # type: ignore[misc]

    metrics = {
        "teacher_coverage": Metric(
            "Teacher coverage", "Answers whose teacher had a solution or feedback to go by.", is_share=True
        ),
        "distill_loss": Metric("Distillation loss", "How far the student is from its teacher."),
        "teacher_gap": Metric(),
    }

    @model_validator(mode="after")
    def _has_a_gradient(self) -> Self:
        if self.sampled_token and self.alpha != 1:
            raise ValueError("sampled_token estimates KL(student || teacher), so it needs alpha: 1")
        if self.top_k == 1 and not self.tail:
            raise ValueError("with top_k: 1 and no tail, both sides give one token all of their probability")
        if self.routed and self.weight in (0, 1):
            raise ValueError("routed shares the answers between SDPO and GRPO, so it needs a weight such as 0.5")
        return self

    def conflicts(self, config: TextSettings) -> dict[str, str]:
        if self.reprompt.in_examples and not config.prompt.examples:
            return {"reprompt.in_examples": "it needs prompt.examples"}
        if self.reprompt.own_examples and config.has_turns:
            return {"reprompt.own_examples": "they are single answers, so they do not go with tools or an environment"}
        return super().conflicts(config)

    @property
    def has_teacher(self) -> bool:
        return self.weight > 0

    @property
    def reads_feedback(self) -> bool:
        return self.has_teacher and self.reprompt.use_feedback

    @property
    def needs_average(self) -> bool:
        return self.has_teacher and self.teacher == "ema"

    def has_signal(self, groups: Sequence[Group]) -> list[bool]:
        """With feedback, even a group in which every answer failed has some."""
        return [bool(self._correction(group)) or (self.weight < 1 and rewards_differ(group)) for group in groups]

    def _correction(self, group: Group) -> Hints | None:
        return correction(group, self.reprompt) if self.has_teacher else None

    def make_batch(self, groups: Sequence[Group], config: TextSettings, renderer: Renderer) -> list[Episode]:
        batch = super().make_batch(groups, config, renderer)
        if not self.has_teacher:
            return batch
        taught, examples = [], solved_failures(groups, renderer, self.reprompt)
        for _, members in itertools.groupby(batch, lambda episode: episode.group):
            group = list(members)
            hints = hints_for(group, self.reprompt)
            task = group[0].task or {}
            prompts = {
                each: teacher_prompt(renderer, task, each, self.reprompt, examples) for each in set(hints) if each
            }
            for episode, own in zip(group, hints, strict=True):
                taught.append(replace(episode, teacher_prompt_ids=prompts[own] if own and episode.in_loss else None))
        return list(map(self._route, taught)) if self.routed else taught

    def _route(self, episode: Episode) -> Episode:
        if is_success(episode, self.reprompt):
            return replace(episode, teacher_prompt_ids=None)
        return replace(episode, advantage=0.0) if _is_taught(episode) else episode

    def describe_batch(self, groups: Sequence[Group], batch: Sequence[Episode]) -> Stats:
        stats = super().describe_batch(groups, batch)
        if self.has_teacher:
            stats["teacher_coverage"] = sum(map(_is_taught, batch)) / max(len(batch), 1)
        # Hints that do not fit the prompt teach nothing.
        if self.weight == 1 and not stats["teacher_coverage"]:
            stats["signal_share"] = 0
        return stats

    def hinted_tasks(self, groups: Sequence[Group], renderer: Renderer) -> list[Hinted]:
        found = {hint: Hinted(hint, advice, []) for hint, advice in _IF_IT_DOES_NOT_HELP.items()}
        examples = solved_failures(groups, renderer, self.reprompt)
        for group in groups:
            hints, task = self._correction(group), group[0].task
            if hints and task:
                own = found["feedback" if hints.solution is None else "a solution"]
                own.cases.append((task, teacher_prompt(renderer, task, hints, self.reprompt, examples)))
        return [each for each in found.values() if each.cases]

    def has_gradient(self, episode: Episode) -> bool:
        return (self.has_teacher and _is_taught(episode)) or (self.weight < 1 and super().has_gradient(episode))

    def loss(self, batch: MicroBatch) -> Tensor:
        if not self.has_teacher:
            return super().loss(batch)
        if self.weight == 1:
            return self._distil(batch, entropy=False)
        if self.beta:
            # Every pass without a gradient comes before the student's.
            _ = batch.reference_logprobs
        distilled = self._distil(batch, entropy=bool(self.entropy_coef))
        return self.weight * distilled + (1 - self.weight) * super().loss(batch)

    def _distil(self, batch: MicroBatch, *, entropy: bool) -> Tensor:
        """The divergence from the teacher. It leaves the student's scores in `batch`, so no logit is computed twice."""
        from verigrad.algorithms.distillation import Divergence, Teacher

        this_round = batch.round
        teacher = Teacher(
            batch,
            this_round.average if self.teacher == "ema" and this_round.average else this_round.reference,
            this_round.config.ema.tau if self.teacher == "trust_region" else 0.0,
            Divergence(self.alpha, self.top_k, self.tail, self.sampled_token, self.is_clip),
        )
        student = batch.predictions
        compared = student.in_chunks(batch.temperature, partial(teacher.compare, entropy=entropy), by_token=True)
        per_token, gaps, batch.logprobs, *entropies = map(student.by_row, compared)
        if entropy:
            batch.entropy = entropies[0]

        mask = student.by_row(teacher.predictors >= 0).to(per_token.device)
        lengths = [len(episode.own_ids) * _is_taught(episode) for episode in batch.minibatch]
        loss = batch.aggregation(self.distill_aggregation, lengths)(per_token * batch.sampler_weights, mask)
        if mask.any():
            batch.log("distill_loss", loss)
            batch.log("teacher_gap", batch.aggregation("token_mean", lengths)(gaps, mask))
        return loss


def _is_taught(episode: Episode) -> bool:
    return episode.in_loss and episode.teacher_prompt_ids is not None
