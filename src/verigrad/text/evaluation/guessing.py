"""What guessing would score on a built-in family's tasks, and whether a policy clearly does better.

A guesser gives every task of a level the same form of answer, and the form that scores best stands for guessing.
A blind choice among the forms scores their mean, so it never does better.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from verigrad.config.text_settings import TextSettings
from verigrad.envs.rewards.listing import verifiers_of
from verigrad.problems import FAMILIES
from verigrad.problems.family import Family
from verigrad.text.evaluation.scores import accuracy
from verigrad.types import Row, Task
from verigrad.util.rows import group_by


def score_guessing(config: TextSettings, tasks: Sequence[Task], answers: Sequence[Row]) -> dict[str, Any]:
    """By family and level, guessing's accuracy on `tasks` beside that of a policy's `answers` to them."""
    by_source = group_by(tasks, "source")
    return {
        family.name: {
            str(level): _beside_guessing(family, members, answers)
            for level, members in sorted(group_by(by_source[family.name], "difficulty").items())
        }
        for family in _families_that_judge_themselves(config)
        if family.guesses and family.name in by_source
    }


def best_guess(family: Family, tasks: Sequence[Task]) -> tuple[str, float]:
    """The form of answer that the family's verifier passes most often, and the share of the tasks that it passes."""
    assert family.guesses
    passes: Counter[str] = Counter()
    for task in tasks:
        for form, guess in family.guesses(task["question"], task["answer"]).items():
            passes[form] += family.verify(task, guess).correct
    ((form, count),) = passes.most_common(1)
    return form, count / len(tasks)


def _beside_guessing(family: Family, tasks: Sequence[Task], answers: Sequence[Row]) -> dict[str, Any]:
    form, share = best_guess(family, tasks)
    asked = {task["id"] for task in tasks}
    final = accuracy([row for row in answers if row["task_id"] in asked])
    is_beaten = final["n"] > 0 and final["interval"][0] > share
    return {"accuracy": share, "form": form, "final": final, "beaten": is_beaten}


def _families_that_judge_themselves(config: TextSettings) -> Iterator[Family]:
    """What guessing scores is unknown where an environment or another verifier says what is right."""
    if config.episodes.environment:
        return
    for source in config.tasks.entries:
        if source.name in FAMILIES:
            listed = verifiers_of(source, config)
            deciders = [each for each in listed if each.decides] or [each for each in listed if each.decides is None]
            if any(each.name == source.name for each in deciders):
                yield FAMILIES[source.name]
