"""The prompt of SDPO's teacher: the question with a peer's right answer or with feedback, after solved examples."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Annotated, NamedTuple, Self

from pydantic import AfterValidator, Field, model_validator

from verigrad.algorithms.algorithm import Group
from verigrad.config.values import Count, Integer, Number, Section, Text, holding
from verigrad.model.plain_calls import transcript_text, whole_text
from verigrad.problems.verifiers.verdict import CUT_OFF_THOUGHT
from verigrad.types import FAILURES, Episode, Message, Task

if TYPE_CHECKING:
    from verigrad.model.renderer import Renderer

_THINKING = re.compile(r"<think>.*?</think>\s*", re.DOTALL)
_GAP = " [...] "
# In characters. With less of a solution's end than this, the teacher might be shown half of its result.
_SHORTEST_END = 40
_MOST_EXAMPLES = 100


class FeedbackExample(Section):
    """A solved example that only the teacher sees. It shows how feedback leads to the right answer."""

    question: Text
    attempt: str = ""
    feedback: Text
    answer: Text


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
    examples: Annotated[list[FeedbackExample], Field(max_length=_MOST_EXAMPLES)] = []
    own_examples: Annotated[Integer, Field(ge=0, le=_MOST_EXAMPLES)] = 0
    max_tokens: Count = 10240

    @model_validator(mode="after")
    def _shows_something(self) -> Self:
        if not (self.use_solution or self.use_feedback):
            raise ValueError("use_solution and use_feedback are both off, so the teacher would learn nothing new")
        for part in ("solution", "feedback"):
            if getattr(self, f"use_{part}") and f"{{{part}}}" not in self.template:
                raise ValueError(f"the template should hold {{{part}}}, unless use_{part} is off")
        return self

    @model_validator(mode="after")
    def _examples_can_be_shown(self) -> Self:
        if (self.examples or self.own_examples) and not self.use_feedback:
            raise ValueError("examples and own_examples show how to use feedback, so they need use_feedback")
        for number, example in enumerate(self.examples, start=1):
            if "{attempt}" in self.feedback_template and not example.attempt:
                raise ValueError(f"feedback_template holds {{attempt}}, so example {number} needs an attempt")
        return self


class Hints(NamedTuple):
    solution: str | None = None
    feedback: str | None = None
    attempt: str = ""

    def shortened(self, most: int) -> Hints:
        solution = self.solution and _without_middle(self.solution, most)
        return Hints(solution, self.feedback and self.feedback[:most], _without_middle(self.attempt, most))


class Shown(NamedTuple):
    """One of the teacher's own solved examples, in the words of the pipeline's prompt."""

    asked: str
    hints: Hints
    answer: str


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


def correction(group: Group, settings: Reprompt) -> Hints | None:
    """The hints of the group's first failure that has any."""
    hinted = zip(group, hints_for(group, settings), strict=True)
    return next((hints for episode, hints in hinted if hints and not is_success(episode, settings)), None)


def solved_failures(groups: Sequence[Group], renderer: Renderer, settings: Reprompt) -> list[Shown]:
    """Examples from a round's own groups: a failure's feedback, then a peer's right answer or else the reference.

    They follow from the round alone, so there is nothing to checkpoint, and every one is a training task.
    """
    from verigrad.model.renderer import around_question

    found: dict[str, Shown] = {}
    for group in groups:
        # There is one to spare, since a task is never its own example.
        if not settings.own_examples or len(found) > settings.own_examples:
            break
        task = group[0].task or {}
        replies = [(each, renderer.split(each.completion or "").text) for each in group]
        solutions = [reply for each, reply in replies if is_success(each, settings)]
        solutions += [renderer.prompt.answered(task)] if task.get("answer") else []
        failures = [
            Hints(None, each.judged.feedback, reply)
            for each, reply in replies
            if each.judged.feedback.strip() and each.judged.status not in FAILURES and not is_success(each, settings)
        ]
        if failures and solutions:
            asked, (_, prefill) = renderer.prompt.asked(task), around_question(task)
            found.setdefault(asked, Shown(asked, failures[0], f"{prefill} {solutions[0].strip()}".strip()))
    return list(found.values())


def feedback_examples(renderer: Renderer, task: Task, own: Sequence[Shown], settings: Reprompt) -> list[Shown]:
    """What the teacher is shown before this task's feedback: the user's examples, and then the round's own."""
    prompt = renderer.prompt
    given = [
        Shown(prompt.asked(dict(each)), Hints(None, each.feedback, each.attempt), prompt.answered(dict(each)))
        for each in settings.examples
    ]
    others = [each for each in own if each.asked != prompt.asked(task)]
    return given + others[: settings.own_examples]


def teacher_prompt(
    renderer: Renderer, task: Task, hints: Hints, settings: Reprompt, own: Sequence[Shown] = ()
) -> Sequence[int] | None:
    """The ids of a task's prompt with these hints, or None if even a little of them does not fit."""

    def content(reply: str | Sequence[Message]) -> str:
        if not isinstance(reply, str):
            return transcript_text([message | {"content": content(message.get("content") or "")} for message in reply])
        return renderer.split(reply).text if settings.remove_thinking else reply

    def encode(shown: Hints) -> Sequence[int]:
        # The student's examples have no feedback to show.
        with_answer = settings.in_examples and shown.solution is not None
        examples = [
            (write_reprompt(asked, Hints(content(answer)) if with_answer else None, settings), answer)
            for asked, answer in renderer.solved_examples(task)
        ]
        if shown.feedback is not None:
            examples += [
                (write_reprompt(each.asked, each.hints, settings), each.answer)
                for each in feedback_examples(renderer, task, own, settings)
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
