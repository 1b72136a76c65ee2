"""SDPO: the policy learns from a teacher, which is the policy itself, shown a peer's right answer or feedback."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal, NamedTuple, Self

from pydantic import AfterValidator, model_validator

from verigrad.algorithms.algorithm import Group, Hinted, rewards_differ
from verigrad.algorithms.batch import MicroBatch
from verigrad.algorithms.grpo import Grpo
from verigrad.config.text_settings import TextSettings
from verigrad.config.values import Count, Fraction, Number, Positive, Section, holding
from verigrad.model.plain_calls import transcript_text, whole_text
from verigrad.problems.verifiers.verdict import CUT_OFF_THOUGHT
from verigrad.types import FAILURES, AggregationMode, Episode, Message, Metric, Stats, Task

if TYPE_CHECKING:
    from torch import Tensor

    from verigrad.model.renderer import Renderer

_THINKING = re.compile(r"<think>.*?</think>\s*", re.DOTALL)
_GAP = " [...] "
# In characters. With less of a solution's end than this, the teacher might be shown half of its result.
_SHORTEST_END = 40


class Reprompt(Section):
    threshold: Number | None = None
    exclude_self: bool = True
    remove_thinking: bool = True
    use_solution: bool = True
    use_feedback: bool = True
    feedback_only_without_solution: bool = True
    template: Annotated[str, AfterValidator(holding("{question}", optional=["{solution}", "{feedback}"]))] = (
        "{question}{solution}{feedback}\n\nAnswer the question correctly."
    )
    solution_template: Annotated[str, AfterValidator(holding("{text}"))] = "\n\nThis answer was right:\n{text}"
    feedback_template: Annotated[str, AfterValidator(holding("{text}", "{attempt}"))] = (
        "\n\nAn earlier answer got this feedback:\n{text}"
    )
    in_examples: bool = False
    max_tokens: Count = 10240

    @model_validator(mode="after")
    def _shows_something(self) -> Self:
        if not (self.use_solution or self.use_feedback):
            raise ValueError("use_solution and use_feedback are both off, so the teacher would learn nothing new")
        for part in ("solution", "feedback"):
            if getattr(self, f"use_{part}") and f"{{{part}}}" not in self.template:
                raise ValueError(f"the template should hold {{{part}}}, unless use_{part} is off")
        return self


class Hints(NamedTuple):
    solution: str | None = None
    feedback: str | None = None
    attempt: str = ""

    def shortened(self, most: int) -> Hints:
        solution = self.solution and _without_middle(self.solution, most)
        return Hints(solution, self.feedback and self.feedback[:most], _without_middle(self.attempt, most))


def _without_middle(answer: str, most: int) -> str:
    """About `most` characters of an answer. It states its result at its end, or else at its start."""
    start = most // 4
    end = max(most - start, _SHORTEST_END)
    return answer if len(answer) <= start + len(_GAP) + end else answer[:start] + _GAP + answer[-end:]


def is_success(episode: Episode, settings: Reprompt) -> bool:
    verdict = episode.judged
    if verdict.status in FAILURES or verdict.reward is None or verdict.feedback == CUT_OFF_THOUGHT:
        return False
    return verdict.correct if settings.threshold is None else verdict.reward >= settings.threshold


def hints_for(group: Sequence[Episode], settings: Reprompt) -> list[Hints | None]:
    """The hints for each episode of a group. None means that the teacher would know nothing more."""
    successes = [episode for episode in group if settings.use_solution and is_success(episode, settings)]
    found: list[Hints | None] = []
    for episode in group:
        peers = (peer for peer in successes if peer is not episode or not settings.exclude_self)
        solution = next((whole_text(peer.completion, peer.transcript) for peer in peers), None)
        if solution and settings.remove_thinking:
            solution = _THINKING.sub("", solution)
        verdict = episode.judged
        is_wanted = settings.use_feedback and not (settings.feedback_only_without_solution and solution is not None)
        feedback = verdict.feedback if is_wanted and (verdict.feedback or "").strip() else None
        # An answer that no reward applies to is not trained on.
        is_blank = verdict.reward is None or (solution is None and feedback is None)
        found.append(
            None if is_blank else Hints(solution, feedback, whole_text(episode.completion, episode.transcript))
        )
    return found


def teacher_prompt(renderer: Renderer, task: Task, hints: Hints, settings: Reprompt) -> Sequence[int] | None:
    """The ids of a task's prompt with these hints, or None if even a little of them does not fit."""

    def content(reply: str | Sequence[Message]) -> str:
        if not isinstance(reply, str):
            return transcript_text([message | {"content": content(message.get("content") or "")} for message in reply])
        return renderer.split(reply).text if settings.remove_thinking else reply

    def encode(shown: Hints) -> Sequence[int]:
        # An example has no feedback to show.
        with_answer = settings.in_examples and shown.solution is not None
        examples = [
            (write_reprompt(asked, Hints(content(answer)) if with_answer else None, settings), answer)
            for asked, answer in renderer.solved_examples(task)
        ]
        return renderer.encode(task, write_reprompt(renderer.prompt.asked(task), shown, settings), examples)

    hints = Hints(hints.solution and content(hints.solution), hints.feedback, content(hints.attempt))
    return fit(hints, encode, min(settings.max_tokens, renderer.room_for_prompts or settings.max_tokens))


def write_reprompt(question: str, hints: Hints | None, settings: Reprompt) -> str:
    if hints is None:
        return question
    solution = "" if hints.solution is None else _fill(settings.solution_template, text=hints.solution)
    feedback = (
        "" if hints.feedback is None else _fill(settings.feedback_template, text=hints.feedback, attempt=hints.attempt)
    )
    return _fill(settings.template, question=question, solution=solution, feedback=feedback)


def _fill(template: str, **slots: str) -> str:
    """In one pass, so that braces in what is put in stay as they are."""
    return re.sub(r"\{(\w+)\}", lambda slot: slots.get(slot[1], slot[0]), template)


def fit(hints: Hints, encode: Callable[[Hints], Sequence[int]], limit: int) -> Sequence[int] | None:
    """Shortens the hints. Cutting the prompt itself would lose the header of the assistant's turn."""
    if len(ids := encode(hints)) <= limit:
        return ids
    fitting, low, high = None, 0, max(len(text or "") for text in hints)
    while high - low > 1:
        middle = (low + high) // 2
        if len(ids := encode(hints.shortened(middle))) <= limit:
            fitting, low = ids, middle
        else:
            high = middle
    return fitting


_IF_IT_DOES_NOT_HELP = {
    "a solution": "Turn on algorithm.reprompt.in_examples, reword its templates, or use GRPO or a larger model.",
    "feedback": "Turn off algorithm.reprompt.use_feedback, or reword its feedback_template.",
}


class Sdpo(Grpo):
    name: str = "sdpo"
    # The rest of the loss is GRPO's.
    weight: Fraction = 1.0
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
        return self

    def conflicts(self, config: TextSettings) -> dict[str, str]:
        if self.reprompt.in_examples and not config.prompt.examples:
            return {"reprompt.in_examples": "it needs prompt.examples"}
        return super().conflicts(config)

    @property
    def has_teacher(self) -> bool:
        return self.weight > 0

    @property
    def needs_average(self) -> bool:
        return self.has_teacher and self.teacher == "ema"

    def has_signal(self, groups: Sequence[Group]) -> list[bool]:
        """With feedback, even a group in which every answer failed has some."""
        return [bool(self._correction(group)) or (self.weight < 1 and rewards_differ(group)) for group in groups]

    def _correction(self, group: Group) -> Hints | None:
        """The hints of the group's first failure that has any."""
        if not self.has_teacher:
            return None
        hinted = zip(group, hints_for(group, self.reprompt), strict=True)
        return next((hints for episode, hints in hinted if hints and not is_success(episode, self.reprompt)), None)

    def make_batch(self, groups: Sequence[Group], config: TextSettings, renderer: Renderer) -> list[Episode]:
        batch = super().make_batch(groups, config, renderer)
        if not self.has_teacher:
            return batch
        taught = []
        for _, members in itertools.groupby(batch, lambda episode: episode.group):
            group = list(members)
            hints = hints_for(group, self.reprompt)
            task = group[0].task or {}
            prompts = {each: teacher_prompt(renderer, task, each, self.reprompt) for each in set(hints) if each}
            for episode, own in zip(group, hints, strict=True):
                taught.append(replace(episode, teacher_prompt_ids=prompts[own] if own and episode.in_loss else None))
        return taught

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
        for group in groups:
            hints, task = self._correction(group), group[0].task
            if hints and task:
                own = found["feedback" if hints.solution is None else "a solution"]
                own.cases.append((task, teacher_prompt(renderer, task, hints, self.reprompt)))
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
