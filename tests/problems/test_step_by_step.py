"""Step-by-step answers to the logic families."""

import itertools

import pytest

from verigrad.problems import FAMILIES, LOGIC_FAMILIES
from verigrad.problems.family import LEVELS
from verigrad.problems.inference import step_by_step
from verigrad.problems.task_source import TaskSource

CHAIN = {
    "question": "If Amy is calm, so is Ben. If Ben is calm, Dan is not. If Dan is not calm, Eva is. Amy is calm. "
    "What follows from all of these together?"
}
SORITES = {
    "question": "All cooks are poets. All poets are judges. All judges are guests. "
    "What follows from all of these together?"
}


def verify(completion, credit=1):
    return step_by_step(FAMILIES["propositional"], credit).verify(CHAIN, completion)


@pytest.mark.parametrize(("name", "level"), list(itertools.product(LOGIC_FAMILIES, LEVELS)))
def test_each_step_of_a_worked_answer_earns_more_and_the_tasks_stay_the_same(name, level):
    family = step_by_step(FAMILIES[name], 1)
    tasks, plain = (TaskSource([each], [level]).take("train", 0, 60) for each in (family, FAMILIES[name]))
    assert [task["id"] for task in tasks] == [task["id"] for task in plain]
    for task in tasks:
        steps = task["answer"].split(". ")
        earned = [family.verify(task, ". ".join(steps[:count])).reward for count in range(len(steps) + 1)]
        assert earned == pytest.approx([*(count / len(steps) - 1 for count in range(len(steps))), 1])
        assert family.verify(task, task["question"]).reward == -1


@pytest.mark.parametrize(
    ("completion", "steps", "feedback"),
    [
        ("Ben is calm. Dan is calm. Eva is calm.", 1, "Step 2: 'Dan is calm' does not follow. Counter-example"),
        ("1. Ben is calm.\n2. Then Dan is not calm.\n3. Eva is not calm.", 2, "Step 3: 'Eva is not calm' does not"),
        ("Ben is calm. Ben is calm. So Ben must be calm.", 1, "Step 2: it is about what an earlier step"),
        ("Amy is calm. Amy is calm. Amy is calm.", 0, "Step 1: 'Amy is calm' says no more than"),
        ("Ben is not calm. Ben is calm. Dan is not calm. Eva is calm.", 0, "Step 1: 'Ben is not calm' does not"),
        ("Let me think. Eva is calm.", 0, "Step 1: Answer with one fact"),
        ("Ben is calm. Dan is not calm.", 2, "stops short of a conclusion"),
    ],
)
def test_only_valid_new_steps_earn_credit_and_the_first_bad_one_is_named(completion, steps, feedback):
    verdict = verify(completion)
    assert (verdict.correct, verdict.reward) == (False, pytest.approx(steps / 3 - 1))
    assert feedback in verdict.feedback
    assert verify(completion, credit=0).reward == -1


def test_padding_adds_nothing_to_a_right_answer_or_a_weaker_form_of_a_step():
    assert verify("Amy is calm. Ben is calm. Ben is calm. Eva is calm. Nonsense.").reward == 1
    judge = step_by_step(FAMILIES["syllogism"], 1).verify
    padded = "Some cooks are judges. All cooks are judges. Some judges are cooks. All poets are guests."
    assert judge(SORITES, padded).reward == judge(SORITES, "All cooks are judges.").reward == -0.5


@pytest.mark.parametrize("steps", ["", "All cooks are judges. "])
def test_trying_some_before_all_gains_nothing(steps):
    judge = step_by_step(FAMILIES["syllogism"], 1).verify
    hedged = judge(SORITES, f"{steps}Some cooks are guests. All cooks are guests.")
    assert (hedged.correct, hedged.reward) == (False, judge(SORITES, steps).reward)
    assert "something stronger" in hedged.feedback
    assert judge(SORITES, f"{steps}All cooks are guests.").correct
