"""Syllogisms: draw a conclusion from "all", "no" and "some" premises.

Levels: 1, the four perfect forms in reading order; 2, the same in either order; 3, every valid form;
4, with an irrelevant premise; 5, a chain of three premises.
"""

import functools
import itertools
import re
from collections.abc import Mapping, Sequence
from random import Random
from typing import Any

from verigrad.problems import words
from verigrad.problems.categorical import Mood, Statement, counter_model, entails, terms_of
from verigrad.problems.family import Family, Problem
from verigrad.problems.inference import judge_conclusion, read_question, write_question
from verigrad.problems.inflection import plural
from verigrad.verifiers.sentence import first_sentence
from verigrad.verifiers.verdict import Verdict, malformed, wrong

_STRONGEST_FIRST: tuple[Mood, ...] = ("all", "no", "some", "some not")
_GROUPS = [plural(noun) for noun in words.PEOPLE]
_STATEMENT = re.compile(
    r"(not all|not every|all|every|each|none|no|some|at least one) (?:of )?(?:the )?(.+?)"
    r" (?:are|is)( not|n't)? (?:also )?(?:an? )?(.+)"
)
_MOODS: dict[tuple[str, bool], Mood] = {
    **{(word, False): "all" for word in ("all", "every", "each")},
    **{(word, False): "no" for word in ("no", "none")},
    **{(word, False): "some" for word in ("some", "at least one")},
    **{(word, True): "some not" for word in ("some", "at least one")},
    **{(word, False): "some not" for word in ("not all", "not every")},
}

# Premises, then their conclusion, over the terms "0", "1", ...
_Form = tuple[Statement, ...]


def parse(sentence: str) -> Statement | None:
    """Read a lower-case sentence. "All ... are not ..." is ambiguous, so it is not read."""
    match = _STATEMENT.fullmatch(sentence)
    mood = _MOODS.get((match[1], bool(match[3]))) if match else None
    return Statement(mood, match[2], match[4]) if match and mood else None


def _statements_about(first: str, second: str) -> list[Statement]:
    return [Statement(mood, *pair) for mood in _STRONGEST_FIRST for pair in ((first, second), (second, first))]


@functools.cache
def _valid_forms(length: int) -> list[_Form]:
    """Every chain of `length` premises that says something about its two ends."""
    links = [_statements_about(str(index), str(index + 1)) for index in range(length)]
    forms = []
    for premises in itertools.product(*links):
        conclusions = [ends for ends in _statements_about("0", str(length)) if entails(premises, ends)]
        if conclusions:
            forms.append((*premises, conclusions[0]))
    return forms


@functools.cache
def _perfect_forms() -> list[_Form]:
    return [form for form in _valid_forms(2) if [statement.subject for statement in form] == ["0", "1", "0"]]


def generate(rng: Random, level: int) -> Problem:
    groups = rng.sample(_GROUPS, 5)
    form = rng.choice(_perfect_forms() if level <= 2 else _valid_forms(3 if level == 5 else 2))
    *premises, conclusion = (Statement(mood, groups[int(a)], groups[int(b)]) for mood, a, b in form)
    if level == 4:
        premises.append(rng.choice(_statements_about(groups[3], groups[4])))
    if level >= 2:
        rng.shuffle(premises)
    return Problem(write_question(premises, needs_all=level == 5), f"{conclusion}.")


def _counter_example(premises: Sequence[Statement], conclusion: Statement) -> str:
    individuals = [
        f"one who is only among the {' and the '.join(terms)}" for terms in counter_model(premises, conclusion)
    ]
    return f"a world with just {'; '.join(individuals)}. The premises are true there, and your conclusion is false."


def verify(task: Mapping[str, Any], completion: str) -> Verdict:
    sentences, needs_all = read_question(task["question"])
    premises = []
    for sentence in sentences:
        if (premise := parse(sentence)) is None:
            raise ValueError(f"'{sentence}' is not an all, no or some statement")
        premises.append(premise)

    said = parse(first_sentence(completion))
    terms = terms_of(premises)
    named = [term if term in terms else plural(term) for term in said[1:]] if said else []
    if said is None or any(" " in term and term not in terms for term in named):
        return malformed("Answer with one sentence: 'All X are Y', 'No X are Y', 'Some X are Y' or 'Some X are not Y'.")
    conclusion = Statement(said.mood, *named)
    # "No" and "some" statements mean the same with their terms swapped.
    extracted = str(Statement(said.mood, *sorted(named)) if said.mood in ("no", "some") else conclusion)
    for term, as_written in zip(named, said[1:], strict=True):
        if term not in terms:
            return wrong(f"The premises say nothing about {as_written}.", str(said))
    return judge_conclusion(
        premises,
        conclusion,
        needs_all=needs_all,
        entails=entails,
        counter_example=_counter_example,
        extracted=extracted,
    )


FAMILY = Family("syllogism", generate, verify)
