"""What guessing scores, against what the families' own odds say that it should."""

import itertools
import re
from statistics import fmean

import pytest

from verigrad.problems import FAMILIES, LOGIC_FAMILIES, words
from verigrad.problems.family import LEVELS
from verigrad.problems.inference import step_by_step
from verigrad.problems.task_source import TaskSource
from verigrad.text.evaluation.guessing import best_guess, score_guessing
from verigrad.text.settings import TextPipeline


def tasks_of(name, level, count):
    return TaskSource([FAMILIES[name]], [level]).take("holdout", 0, count)


def answered(tasks, right):
    return [{"task_id": task["id"], "greedy": True, "correct": number < right} for number, task in enumerate(tasks)]


def pipeline(**settings):
    return TextPipeline.model_validate({"model": {"name": "any"}, **settings})


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("name", FAMILIES)
def test_every_guess_is_well_formed_and_one_answer_among_them_is_right(name, level):
    family = FAMILIES[name]
    for task in tasks_of(name, level, 40):
        verdicts = [family.verify(task, guess) for guess in family.guesses(task["question"], task["answer"]).values()]
        assert {verdict.status for verdict in verdicts} == {"ok"}, task
        assert len({verdict.extracted for verdict in verdicts if verdict.correct}) == 1, task


@pytest.mark.parametrize(
    ("name", "level", "odds"),
    [("syllogism", 1, 1 / 4), ("propositional", 2, 1 / 2), ("agreement", 3, 1 / 2), ("movement", 2, 1 / 4)],
)
def test_guessing_scores_about_the_odds_that_tasks_are_drawn_with(name, level, odds):
    assert best_guess(FAMILIES[name], tasks_of(name, level, 400))[1] == pytest.approx(odds, abs=0.06)


def test_a_hedge_scores_only_where_nothing_stronger_follows():
    premises = ["All cooks are poets", "Some cooks are poets", "All poets are cooks"]
    tasks = [
        {"question": f"{premise}. All poets are judges. What follows?", "answer": f"{mood} cooks are judges."}
        for premise, mood in zip(premises, ["All", "Some", "Some"], strict=True)
    ]
    assert best_guess(FAMILIES["syllogism"], tasks) == ("Some X are Y", 2 / 3)


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("name", LOGIC_FAMILIES)
def test_a_blind_choice_among_all_well_formed_answers_scores_no_more(name, level):
    def well_formed(question):
        named = set(re.findall(r"\w+", question))
        if name == "propositional":
            (state,) = named & set(words.STATES)
            return [f"{person} {verb} {state}" for person in named & set(words.NAMES) for verb in ("is", "is not")]
        pairs = itertools.permutations(named & set(map(words.plural, words.PEOPLE)), 2)
        forms = ("All {} are {}", "No {} are {}", "Some {} are {}", "Some {} are not {}")
        return [form.format(*pair) for pair in pairs for form in forms]

    family, tasks = FAMILIES[name], tasks_of(name, level, 20)
    blind = fmean(fmean(family.verify(task, each).correct for each in well_formed(task["question"])) for task in tasks)
    assert 0 < blind <= best_guess(family, tasks)[1]


@pytest.mark.parametrize("name", LOGIC_FAMILIES)
def test_steps_in_the_references_change_nothing(name):
    worked = TaskSource([step_by_step(FAMILIES[name], 1)], [5]).take("holdout", 0, 30)
    assert all(task["answer"].count(".") > 1 for task in worked)
    assert best_guess(FAMILIES[name], worked) == best_guess(FAMILIES[name], tasks_of(name, 5, 30))


def test_a_level_beats_guessing_only_if_its_whole_interval_does():
    easy, hard = tasks_of("agreement", 1, 40), tasks_of("agreement", 4, 40)
    levels = score_guessing(pipeline(), hard + easy, answered(easy, 38) + answered(hard, 25))["agreement"]
    assert [(level, each["final"]["accuracy"], each["beaten"]) for level, each in levels.items()] == [
        ("1", 38 / 40, True),
        ("4", 25 / 40, False),
    ]
    assert 0.5 <= levels["4"]["accuracy"] < 25 / 40


@pytest.mark.parametrize(
    ("verifiers", "known"),
    [
        (["auto"], ["agreement"]),
        (["agreement", {"name": "exact", "decides": False}], ["agreement"]),
        (["exact"], []),
        (["auto", {"name": "exact", "decides": True}], []),
    ],
)
def test_guessing_is_known_only_where_the_familys_verifier_decides(verifiers, known):
    tasks = tasks_of("agreement", 1, 4)
    assert list(score_guessing(pipeline(reward={"verifiers": verifiers}), tasks, answered(tasks, 2))) == known


def test_a_file_has_no_figure_even_if_its_category_is_a_familys_name():
    tasks = [task | {"source": "own.jsonl"} for task in tasks_of("agreement", 1, 4)]
    assert score_guessing(pipeline(tasks={"sources": ["own.jsonl", "agreement"]}), tasks, answered(tasks, 2)) == {}
