"""What every family promises at every level."""

import functools
import itertools
import re
from collections import Counter

import pytest

from verigrad.problems import FAMILIES, VERIFIERS
from verigrad.problems.family import LEVELS
from verigrad.problems.task_source import TaskSource

pytestmark = [pytest.mark.parametrize("level", LEVELS), pytest.mark.parametrize("name", FAMILIES)]


@functools.cache
def tasks_of(name, level):
    return TaskSource([FAMILIES[name]], [level]).take("train", 0, 200)


def sentences_of(question):
    """Each premise or statement, as it is written and without its marks."""
    sentences = re.split(r"(?<=[.?:]) ", question)
    bare = [re.sub(r"[][()]", "", sentence) for sentence in sentences]
    return {*sentences, *bare, *(re.sub(r" \(to \w+\)", "", sentence) for sentence in sentences)}


def test_the_stored_answer_passes(name, level):
    for task in tasks_of(name, level):
        verdict = VERIFIERS[name](task, task["answer"])
        assert (verdict.reward, verdict.correct, verdict.status) == (1.0, True, "ok"), task
        assert verdict.feedback


def test_the_verdict_comes_from_the_question_and_not_the_stored_answer(name, level):
    tasks = tasks_of(name, level)
    for task, other in itertools.pairwise(tasks[:30]):
        for completion in (task["answer"], other["answer"]):
            verdict = VERIFIERS[name]({"question": task["question"]}, completion)
            assert VERIFIERS[name]({**task, "answer": other["answer"]}, completion) == verdict


def test_an_empty_answer_is_malformed(name, level):
    for task in tasks_of(name, level)[:20]:
        for completion in ("", " \n", ".", "Answer:"):
            verdict = VERIFIERS[name](task, completion)
            assert (verdict.reward, verdict.correct, verdict.status) == (-1.0, False, "malformed")


def test_the_question_echoed_never_passes(name, level):
    for task in tasks_of(name, level):
        assert VERIFIERS[name](task, task["question"]).reward == -1.0, task


def test_a_repeated_premise_never_passes(name, level):
    for task in tasks_of(name, level):
        for sentence in sentences_of(task["question"]):
            assert VERIFIERS[name](task, sentence).reward == -1.0, (task, sentence)


def test_no_constant_answer_passes_more_than_two_fifths(name, level):
    tasks = tasks_of(name, level)
    commonest = [answer for answer, _ in Counter(task["answer"] for task in tasks).most_common(8)]
    generic = ["Yes.", "Nothing follows.", "Some X are Y.", "Some people are people.", "He is not.", "Who did it?"]
    for constant in commonest + generic:
        assert sum(VERIFIERS[name](task, constant).correct for task in tasks[:50]) <= 20, constant


def test_the_question_never_shows_its_answer(name, level):
    for task in tasks_of(name, level):
        assert task["answer"].lower().rstrip(".?") not in task["question"].lower(), task


def test_a_right_answer_followed_by_400_characters_passes(name, level):
    tails = [(" That is all I know." * 20), "\n" + "x" * 399, "x" * 400, "1" * 400, " and so on" * 400]
    for task in tasks_of(name, level)[:20]:
        for tail in tails:
            assert VERIFIERS[name](task, task["answer"] + tail).correct, (task, tail[:20])


def test_decoration_changes_neither_the_verdict_nor_the_vote(name, level):
    for task in tasks_of(name, level)[:10]:
        answer = task["answer"]
        plain = VERIFIERS[name](task, answer)
        for form in (answer.upper(), answer[:-1], f"**{answer}**", f'Answer:\n"{answer}"', f"  Therefore, {answer}"):
            assert VERIFIERS[name](task, form) == plain, form


def test_hedges_and_lists_do_not_pass(name, level):
    tasks = tasks_of(name, level)
    for task, other in itertools.pairwise(tasks[:20]):
        good, bad = task["answer"][:-1], other["answer"][:-1]
        hedges = [f"{good} or not.", f"Maybe {good}.", f"It is false that {good}.", f"{bad}. {good}.", f"{bad}\n{good}"]
        for joint in (" or ", ", ", "; ", " / ", " and ", " "):
            hedges += [f"{good}{joint}{bad}.", f"{bad}{joint}{good}."]
        # The retraction lies beyond what a verifier reads.
        hedges.append(f"{good}{' ' * 2000}or not.")
        for hedge in hedges:
            assert VERIFIERS[name](task, hedge).reward == -1.0, hedge
