"""The prompts of SDPO's teacher."""

from collections.abc import Sequence

from verigrad.algorithms.reprompt import Hints, fit, hints_for, write_reprompt
from verigrad.config.algorithms import Reprompt
from verigrad.text.runtime import Runtime
from verigrad.types import Row


def teacher_prompts(runtime: Runtime, task: Row, group: Sequence[Row], rule: Reprompt) -> list[Sequence[int] | None]:
    """For each of a group's rollouts, with their verdicts. None where it has no hint, or none fits."""
    hints = hints_for(group, rule)
    ids = {each: teacher_prompt(runtime, task, each, rule) for each in set(hints) if each}
    return [each and ids[each] for each in hints]


def teacher_prompt(runtime: Runtime, task: Row, hints: Hints, rule: Reprompt) -> Sequence[int] | None:
    def encode(shown: Hints) -> Sequence[int]:
        def example(asked: str, answered: str) -> str:
            # An example has no feedback to show.
            with_answer = rule.in_examples and shown.solution is not None
            return write_reprompt(asked, Hints(answered) if with_answer else None, rule)

        question = write_reprompt(runtime.config.prompt.asked(task), shown, rule)
        return runtime.encode(task, question, [(example(*each), each[1]) for each in runtime.solved_examples(task)])

    return fit(hints, encode, min(rule.max_tokens, runtime.room_for_prompts or rule.max_tokens))
