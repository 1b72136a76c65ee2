"""What SDPO's teacher is told beside the question: a peer's right answer, and the verifier's feedback."""

import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Annotated, NamedTuple, Self

from pydantic import AfterValidator, model_validator

from verigrad.config.values import Count, Number, Section, holding
from verigrad.types import FAILURES, Episode, Task

if TYPE_CHECKING:
    from verigrad.model.renderer import Renderer

_THINKING = re.compile(r"<think>.*?</think>\s*", re.DOTALL)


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

    def shortened(self, most: int) -> "Hints":
        return Hints(
            self.solution and self.solution[:most], self.feedback and self.feedback[:most], self.attempt[:most]
        )


def is_success(episode: Episode, settings: Reprompt) -> bool:
    verdict = episode.judged
    if verdict.status in FAILURES or verdict.reward is None:
        return False
    return verdict.correct if settings.threshold is None else verdict.reward >= settings.threshold


def hints_for(group: Sequence[Episode], settings: Reprompt) -> list[Hints | None]:
    """The hints for each episode of a group. None means that the teacher would know nothing more."""
    successes = [episode for episode in group if settings.use_solution and is_success(episode, settings)]
    found: list[Hints | None] = []
    for episode in group:
        peers = (peer for peer in successes if peer is not episode or not settings.exclude_self)
        solution = next((peer.completion for peer in peers), None)
        if solution and settings.remove_thinking:
            solution = _THINKING.sub("", solution)
        verdict = episode.judged
        is_wanted = settings.use_feedback and not (settings.feedback_only_without_solution and solution is not None)
        feedback = verdict.feedback if is_wanted and (verdict.feedback or "").strip() else None
        # An answer that no reward applies to is not trained on.
        is_blank = verdict.reward is None or (solution is None and feedback is None)
        found.append(None if is_blank else Hints(solution, feedback, episode.completion or ""))
    return found


def teacher_prompt(renderer: "Renderer", task: Task, hints: Hints, settings: Reprompt) -> Sequence[int] | None:
    """The ids of a task's prompt with these hints, or None if even a little of them does not fit."""

    def encode(shown: Hints) -> Sequence[int]:
        # An example has no feedback to show.
        with_answer = settings.in_examples and shown.solution is not None
        examples = [
            (write_reprompt(asked, Hints(answer) if with_answer else None, settings), answer)
            for asked, answer in renderer.solved_examples(task)
        ]
        return renderer.encode(task, write_reprompt(renderer.prompt.asked(task), shown, settings), examples)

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
    """Shortens the hints from their ends. Cutting the prompt itself would lose the header of the assistant's turn."""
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
