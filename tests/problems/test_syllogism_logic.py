"""The syllogism verifier against an oracle that tries explicit sets."""

import functools
import itertools
import re
from random import Random

import pytest

from verigrad.problems.family import LEVELS
from verigrad.problems.inference import write_question
from verigrad.problems.syllogism import FAMILY, Statement, _valid_forms, entails, generate

verify = FAMILY.verify
TRUE_OF = {
    "all": lambda a, b: a <= b,
    "no": lambda a, b: not a & b,
    "some": lambda a, b: bool(a & b),
    "some not": lambda a, b: bool(a - b),
}
BARBARA = "All cooks are poets. All poets are judges. What follows?"
FERIO = "Some cooks are poets. No poets are judges. What follows?"
DARAPTI = "All poets are cooks. All poets are judges. What follows?"
CELARENT = "All cooks are poets. No poets are judges. What follows?"
ENDS = ("cooks", "judges")
CHAIN = "All cooks are poets. All poets are judges. No judges are pilots. What follows from all of these together?"


def holds(statement, world):
    mood, subject, predicate = statement
    return TRUE_OF[mood](world[subject], world[predicate])


def read(sentence):
    first, subject, _, *rest = sentence.lower().split()
    return (f"{first} not" if len(rest) == 2 else first, subject, rest[-1])


@functools.cache
def worlds(terms, size):
    """Every way to give each term a non-empty subset of `size` individuals, up to renaming the individuals."""
    kinds = list(itertools.product((False, True), repeat=terms))
    found = (
        [{who for who, kind in enumerate(people) if kind[term]} for term in range(terms)]
        for people in itertools.combinations_with_replacement(kinds, size)
    )
    return [world for world in found if all(world)]


@functools.cache
def true_in(statement, terms, size):
    return frozenset(index for index, world in enumerate(worlds(terms, size)) if holds(statement, world))


def follows(premises, conclusion, terms, size):
    return frozenset.intersection(*(true_in(p, terms, size) for p in premises)) <= true_in(conclusion, terms, size)


def is_strongest(premises, conclusion, terms, size):
    """Whether nothing that follows about the same two terms is true in only some of the conclusion's worlds."""
    rivals = [(mood, *pair) for mood in TRUE_OF for pair in itertools.permutations(conclusion[1:])]
    return not any(
        follows(premises, rival, terms, size) and true_in(rival, terms, size) < true_in(conclusion, terms, size)
        for rival in rivals
    )


def cases(level):
    """Generated premises with every conclusion over their terms."""
    rng = Random(level)
    for _ in range(25):
        question = generate(rng, level).question
        premises = [read(sentence) for sentence in question.split(". ")[:-1]]
        terms = sorted({term for premise in premises for term in premise[1:]})
        for mood, a, b in itertools.product(TRUE_OF, terms, terms):
            yield question, premises, terms, (mood, a, b)


def test_every_two_premise_inference_matches_explicit_sets():
    statements = list(itertools.product(TRUE_OF, range(3), range(3)))
    named = {statement: Statement(statement[0], str(statement[1]), str(statement[2])) for statement in statements}
    # Three statements and three terms never need more than six individuals.
    for first, second in itertools.combinations(statements, 2):
        for conclusion in statements:
            expected = follows([first, second], conclusion, 3, 6)
            assert entails([named[first], named[second]], named[conclusion]) == expected, (first, second, conclusion)


def test_24_of_the_256_classical_forms_are_valid():
    valid = sum(
        entails([Statement(major, *first), Statement(minor, *second)], Statement(mood, "s", "p"))
        for major, minor, mood in itertools.product(TRUE_OF, repeat=3)
        for first, second in itertools.product(("mp", "pm"), ("sm", "ms"))
    )
    assert valid == 24


@pytest.mark.parametrize("level", LEVELS)
def test_exactly_the_strongest_conclusions_that_need_the_premises_pass(level):
    # Enough individuals for these premises; with five terms, more would make the oracle slow.
    size = 3 if level == 4 else 4
    for question, premises, terms, conclusion in cases(level):
        *numbered, goal = [(mood, terms.index(a), terms.index(b)) for mood, a, b in (*premises, conclusion)]
        too_few = itertools.combinations(numbered, 2 if level == 5 else 1)
        expected = (
            follows(numbered, goal, len(terms), size)
            and not any(follows(fewer, goal, len(terms), size) for fewer in too_few)
            and is_strongest(numbered, goal, len(terms), size)
        )
        verdict = verify({"question": question}, str(Statement(*conclusion)))
        assert (verdict.correct, verdict.status) == (expected, "ok"), (question, conclusion)


@pytest.mark.parametrize("level", LEVELS)
def test_a_counter_example_makes_the_premises_true_and_the_conclusion_false(level):
    for question, premises, terms, conclusion in cases(level):
        feedback = verify({"question": question}, str(Statement(*conclusion))).feedback
        if entails([Statement(*premise) for premise in premises], Statement(*conclusion)):
            assert "Counter-example" not in feedback
            continue
        people = [groups.split(" and the ") for groups in re.findall(r"only among the ([^;.]+)", feedback)]
        world = {term: {who for who, groups in enumerate(people) if term in groups} for term in terms}
        assert all(world.values()), feedback
        assert all(holds(premise, world) for premise in premises), (question, feedback)
        assert not holds(conclusion, world), (question, feedback)


@pytest.mark.parametrize(
    ("question", "completion"),
    [
        (BARBARA, "Every cook is a judge."),
        (BARBARA, "All of the cooks are also judges."),
        (BARBARA, "Each cook is a judge, too."),
        (BARBARA, "All cooks are judges, because all poets are."),
        (FERIO, "Some cooks aren't judges."),
        (FERIO, "Not all cooks are judges."),
        (FERIO, "At least one cook is not a judge."),
        (CHAIN, "None of the pilots are cooks."),
        ("Every cook is a poet. All poets are judges. What follows?", "All cooks are judges."),
        ("Every man is a human. No humans are gods. What follows?", "No men are gods."),
    ],
)
def test_another_wording_of_a_conclusion_passes(question, completion):
    assert verify({"question": question}, completion).correct


def test_some_passes_where_nothing_stronger_follows_and_equivalent_answers_vote_together():
    plain, swapped = (verify({"question": DARAPTI}, f"Some {a} are {b}.") for a, b in itertools.permutations(ENDS))
    assert plain.correct
    assert swapped.correct
    assert plain.extracted == swapped.extracted


@pytest.mark.parametrize("length", [2, 3])
def test_the_reference_of_every_form_that_can_be_generated_passes(length):
    for *premises, reference in _valid_forms(length):
        question = write_question(premises, needs_all=length == 3).translate(str.maketrans("0123", "pqrs"))
        assert verify({"question": question}, str(reference).translate(str.maketrans("0123", "pqrs"))).correct, question


@pytest.mark.parametrize(
    ("question", "completion", "status", "reason"),
    [
        (BARBARA, "All judges are cooks.", "ok", "Counter-example"),
        (BARBARA, "Some poets are cooks.", "ok", "says no more than 'All cooks are poets'"),
        (BARBARA, "Some cooks are judges.", "ok", "so does something stronger"),
        (BARBARA, "Some judges are cooks.", "ok", "so does something stronger"),
        (CELARENT, "Not all judges are cooks.", "ok", "so does something stronger"),
        (CHAIN, "Some cooks are not pilots.", "ok", "so does something stronger"),
        (BARBARA, "All cooks are cooks.", "ok", "says no more than"),
        (BARBARA, "All cooks are pilots.", "ok", "say nothing about pilots"),
        (CHAIN, "All cooks are judges.", "ok", "only some of the premises"),
        (BARBARA, "All X are Y.", "malformed", "two groups in the premises"),
        (BARBARA, "Cooks judge.", "malformed", "one sentence"),
        (BARBARA, "All cooks are judges or poets.", "malformed", "one sentence"),
        (BARBARA, "All or some cooks are judges.", "malformed", "one sentence"),
        (FERIO, "All cooks are not judges.", "malformed", "one sentence"),
    ],
)
def test_wrong_logic_is_told_apart_from_bad_format(question, completion, status, reason):
    verdict = verify({"question": question}, completion)
    assert (verdict.reward, verdict.status) == (-1.0, status)
    assert reason in verdict.feedback
