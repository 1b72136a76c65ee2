"""The propositional verifier against an oracle with its own reading of each sentence."""

import itertools
import re
from random import Random

import pytest

from verigrad.problems.family import LEVELS
from verigrad.problems.propositional import FAMILY, entails, generate, parse

verify = FAMILY.verify
MEANINGS = {
    "{} is STATE": lambda a: a,
    "{} is not STATE": lambda a: not a,
    "If {} is STATE, so is {}": lambda a, b: b if a else True,
    "If {} is STATE, {} is not": lambda a, b: not b if a else True,
    "If {} is not STATE, {} is": lambda a, b: True if a else b,
    "If {} is not STATE, neither is {}": lambda a, b: True if a else not b,
    "Of {} and {}, at least one is STATE": lambda a, b: a or b,
    "{} and {} are not both STATE": lambda a, b: not (a and b),
    "Of {} and {}, exactly one is STATE": lambda a, b: a != b,
}
NAME = re.compile(r"\b(?!If\b|Of\b)[A-Z]\w+")
PONENS = "If Amy is calm, so is Ben. Amy is calm. What follows?"
TOLLENS = "If Amy is calm, so is Ben. Ben is not calm. What follows?"
CHAIN = "If Amy is calm, so is Ben. If Ben is calm, Eva is not. Amy is calm. What follows from all of these together?"


def holds(sentence, state, world):
    shape = re.sub(rf"\b{state}\b", "STATE", NAME.sub("{}", sentence))
    return MEANINGS[shape](*(world[name] for name in NAME.findall(sentence)))


def truth_table(sentences, state):
    """The rows in which each sentence is true."""
    names = sorted(set(NAME.findall(" ".join(sentences))))
    rows = [dict(zip(names, row, strict=True)) for row in itertools.product((False, True), repeat=len(names))]
    return {text: {index for index, row in enumerate(rows) if holds(text, state, row)} for text in sentences}


def follows(table, premises, conclusion):
    return set.intersection(*(table[premise] for premise in premises)) <= table[conclusion]


def cases(level):
    """Generated premises with every fact about their people."""
    rng = Random(level)
    for _ in range(60):
        question, answer, _ = generate(rng, level)
        premises, state = question.split(". ")[:-1], answer[:-1].split()[-1]
        names = sorted(set(NAME.findall(" ".join(premises))))
        facts = [f"{name} {verb} {state}" for name in names for verb in ("is", "is not")]
        yield question, premises, state, facts, truth_table(premises + facts, state)


def test_every_kind_of_sentence_matches_a_truth_table():
    sentences = [
        shape.replace("STATE", "calm").format(*names)
        for shape in MEANINGS
        for names in itertools.permutations(("Amy", "Ben", "Eva"), shape.count("{}"))
    ]
    table, parsed = truth_table(sentences, "calm"), {text: parse(text.lower()) for text in sentences}
    rng = Random(0)
    for _ in range(5000):
        *premises, conclusion = rng.choices(sentences, k=rng.randint(2, 4))
        found = entails([parsed[premise] for premise in premises], parsed[conclusion])
        assert found == follows(table, premises, conclusion), (premises, conclusion)


@pytest.mark.parametrize("level", LEVELS)
def test_exactly_the_facts_that_need_the_premises_pass(level):
    for question, premises, _, facts, table in cases(level):
        too_few = list(itertools.combinations(premises, len(premises) - 1 if level >= 4 else 1))
        new = [fact for fact in facts if not any(follows(table, fewer, fact) for fewer in too_few)]
        expected = [fact for fact in new if follows(table, premises, fact)]
        assert len(expected) == 1, question
        assert [fact for fact in facts if verify({"question": question}, fact).correct] == expected, question


@pytest.mark.parametrize("level", LEVELS)
def test_a_counter_example_makes_the_premises_true_and_the_conclusion_false(level):
    for question, premises, state, facts, table in cases(level):
        for fact in facts:
            example = verify({"question": question}, fact).feedback.partition("Counter-example: ")[2]
            assert bool(example) != follows(table, premises, fact)
            if example:
                world = {name: not denied for name, denied in re.findall(rf"(\w+) is (not )?{state}\b", example)}
                assert all(holds(premise, state, world) for premise in premises), (question, example)
                assert not holds(fact, state, world), (question, example)


@pytest.mark.parametrize(
    ("question", "completion"),
    [
        (PONENS, "Ben must be calm."),
        (PONENS, "Ben must also be calm."),
        (PONENS, "So Ben is also calm."),
        (PONENS, "Ben also is calm."),
        (PONENS, "Ben is calm, too."),
        (PONENS, "Ben is calm as well, since Amy is."),
        (TOLLENS, "Amy isn\u2019t calm either."),
        (TOLLENS, "Amy cannot be calm."),
        (TOLLENS, "Amy must not be calm."),
        (TOLLENS, "It follows that Amy is not calm because Ben is not."),
    ],
)
def test_another_wording_of_a_fact_passes(question, completion):
    verdict = verify({"question": question}, completion)
    assert verdict.correct
    assert verdict.extracted == ("Ben is calm" if question == PONENS else "Amy is not calm")


def test_either_of_two_derivable_facts_passes():
    task = {"question": "If Amy is calm, so is Ben. If Amy is calm, Eva is not. Amy is calm. What follows?"}
    assert verify(task, "Ben is calm.").correct
    assert verify(task, "Eva is not calm.").correct


@pytest.mark.parametrize(
    ("question", "completion", "status", "reason"),
    [
        (PONENS, "Ben is not calm.", "ok", "Counter-example"),
        ("If Amy is calm, so is Ben. Ben is calm. What follows?", "Amy is calm.", "ok", "Counter-example"),
        (PONENS, "Amy is calm, because Ben is calm.", "ok", "says no more than"),
        (PONENS, "Ben is happy.", "ok", "do not say whether Ben is happy"),
        (PONENS, "Tom is calm.", "ok", "do not say whether Tom is calm"),
        (CHAIN, "Ben is calm.", "ok", "only some of the premises"),
        (PONENS, "Of Amy and Ben, at least one is calm.", "malformed", "one fact"),
        (PONENS, "He is calm.", "malformed", "by name"),
        (PONENS, "Ben might be calm.", "malformed", "one fact"),
        (PONENS, "Ben is calm too or not calm.", "malformed", "one fact"),
        (TOLLENS, "Amy is not.", "malformed", "one fact"),
    ],
)
def test_wrong_logic_is_told_apart_from_bad_format(question, completion, status, reason):
    verdict = verify({"question": question}, completion)
    assert (verdict.reward, verdict.status) == (-1.0, status)
    assert reason in verdict.feedback
