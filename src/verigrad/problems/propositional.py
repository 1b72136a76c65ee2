"""Propositional logic: derive a fact about one person from rules and a fact about another.

Rules leave their second half elliptical ("so is Ben"), so no part of a question is a passing answer.

Levels: 1, modus ponens; 2, with a rule that does not apply; 3, one rule of any kind, used in either
direction; 4, a chain of two rules; 5, a chain of three, shuffled.
"""

import functools
import itertools
import re
from collections.abc import Mapping, Sequence
from random import Random
from typing import Any, NamedTuple

from verigrad.problems import words
from verigrad.problems.categorical import membership_masks
from verigrad.problems.family import Family, Problem
from verigrad.problems.inference import judge_conclusion, read_question, write_question
from verigrad.verifiers.sentence import first_sentence
from verigrad.verifiers.verdict import Verdict, malformed, wrong

_IS, _IS_NOT = "{a} is {state}", "{a} is not {state}"
_SO_IS, _THEN_NOT = "If {a} is {state}, so is {b}", "If {a} is {state}, {b} is not"

# Each sentence of the language, and the truth values of its people that make it false.
_FALSE_WHEN: dict[str, tuple[tuple[bool, ...], ...]] = {
    _IS: ((False,),),
    _IS_NOT: ((True,),),
    _SO_IS: ((True, False),),
    _THEN_NOT: ((True, True),),
    "If {a} is not {state}, {b} is": ((False, False),),
    "If {a} is not {state}, neither is {b}": ((False, True),),
    "Of {a} and {b}, at least one is {state}": ((False, False),),
    "{a} and {b} are not both {state}": ((True, True),),
    "Of {a} and {b}, exactly one is {state}": ((False, False), (True, True)),
}
_RULES = [template for template in _FALSE_WHEN if "{b}" in template]
_PATTERNS = {
    template: re.compile(re.sub(r"\{(\w+)\}", r"(?P<\1>(?!not\\b)\\w+)", template.lower())) for template in _FALSE_WHEN
}
_PARAPHRASES = (
    ("isn't", "is not"),
    ("cannot be", "is not"),
    ("can't be", "is not"),
    ("must be", "is"),
    ("is also", "is"),
)


class Sentence(NamedTuple):
    template: str
    people: tuple[str, ...]
    state: str

    def __str__(self) -> str:
        return self.template.format(a=self.people[0], b=self.people[-1], state=self.state)


def _fact(person: str, state: str, holds: bool) -> Sentence:
    return Sentence(_IS if holds else _IS_NOT, (person,), state)


def parse(sentence: str) -> Sentence | None:
    for template, pattern in _PATTERNS.items():
        if match := pattern.fullmatch(sentence):
            people = (match["a"], match["b"]) if "{b}" in template else (match["a"],)
            return Sentence(template, tuple(name.capitalize() for name in people), match["state"])
    return None


def _atoms(sentences: Sequence[Sentence]) -> list[tuple[str, str]]:
    return list(dict.fromkeys([(person, sentence.state) for sentence in sentences for person in sentence.people]))


def _counter_rows(premises: Sequence[Sentence], conclusion: Sentence) -> int:
    """The rows of the truth table, as bits, in which the premises are true and the conclusion is false."""
    atoms = _atoms([*premises, conclusion])
    true_in = dict(zip(atoms, membership_masks(len(atoms)), strict=True))

    def false_in(sentence: Sentence) -> int:
        rows = 0
        for values in _FALSE_WHEN[sentence.template]:
            matching = (1 << 2 ** len(atoms)) - 1
            for person, value in zip(sentence.people, values, strict=True):
                matching &= true_in[person, sentence.state] if value else ~true_in[person, sentence.state]
            rows |= matching
        return rows

    rows = false_in(conclusion)
    for premise in premises:
        rows &= ~false_in(premise)
    return rows


def entails(premises: Sequence[Sentence], conclusion: Sentence) -> bool:
    return not _counter_rows(premises, conclusion)


def _counter_example(premises: Sequence[Sentence], conclusion: Sentence) -> str:
    row = _counter_rows(premises, conclusion).bit_length() - 1
    atoms = _atoms([*premises, conclusion])
    facts = [str(_fact(person, state, bool(row >> index & 1))) for index, (person, state) in enumerate(atoms)]
    return f"{', '.join(facts)}. The premises are true then, and your conclusion is false."


@functools.cache
def _steps(known: bool, wanted: bool) -> list[tuple[str, int]]:
    """The rules, each with a direction, that lead from a fact about one person to one about another."""
    return [
        (template, direction)
        for template, direction in itertools.product(_RULES, (1, -1))
        if entails([_fact("a", "", known), Sentence(template, ("a", "b")[::direction], "")], _fact("b", "", wanted))
    ]


def generate(rng: Random, level: int) -> Problem:
    people, state = rng.sample(words.NAMES, 4), rng.choice(words.STATES)
    length = max(1, level - 2)
    values = [level <= 2 or rng.random() < 0.5, *(rng.random() < 0.5 for _ in range(length))]
    rules = []
    for index in range(length):
        if level <= 2:
            template, direction = _SO_IS if values[1] else _THEN_NOT, 1
        else:
            template, direction = rng.choice(_steps(values[index], values[index + 1]))
        rules.append(Sentence(template, (people[index], people[index + 1])[::direction], state))
    if level == 2:
        rules.insert(rng.randrange(2), Sentence(rng.choice((_SO_IS, _THEN_NOT)), (people[2], people[3]), state))
    premises = [*rules, _fact(people[0], state, values[0])]
    if level == 5:
        rng.shuffle(premises)
    return Problem(write_question(premises, needs_all=level >= 4), f"{_fact(people[length], state, values[-1])}.")


def verify(task: Mapping[str, Any], completion: str) -> Verdict:
    sentences, needs_all = read_question(task["question"])
    premises = []
    for sentence in sentences:
        if (premise := parse(sentence)) is None:
            raise ValueError(f"'{sentence}' is not a fact or a rule")
        premises.append(premise)

    said = first_sentence(completion)
    for paraphrase, plain in _PARAPHRASES:
        said = said.replace(paraphrase, plain)
    conclusion = parse(said.removesuffix(" too").removesuffix(" either").removesuffix(","))
    # A rule is no answer: any known fact could be weakened into a true one.
    if conclusion is None or len(conclusion.people) > 1:
        state = premises[0].state
        return malformed(f"Answer with one fact about one person: 'X is {state}' or 'X is not {state}'.")
    if (conclusion.people[0], conclusion.state) not in _atoms(premises):
        return wrong(f"The premises do not say whether {conclusion.people[0]} is {conclusion.state}.", str(conclusion))
    return judge_conclusion(
        premises,
        conclusion,
        needs_all=needs_all,
        entails=entails,
        counter_example=_counter_example,
        extracted=str(conclusion),
    )


FAMILY = Family("propositional", generate, verify)
