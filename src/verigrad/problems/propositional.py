"""Propositional logic: derive a fact about one person from rules and a fact about another.

Rules leave their second half elliptical ("so is Ben"), so no part of a question is a passing answer.

Levels: 1, modus ponens; 2, with a rule that does not apply; 3, one rule of any kind, used in either
direction; 4, a chain of two rules; 5, a chain of three, shuffled.
"""

import functools
import itertools
import re
from collections.abc import Sequence
from random import Random
from typing import NamedTuple

from verigrad.problems import inference, words
from verigrad.problems.family import Problem
from verigrad.problems.inference import Step
from verigrad.problems.verifiers.verdict import malformed, wrong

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
    template: re.compile(re.sub(r"\{(\w+)\}", r"(?P<\1>(?!not\\b)\\w++)", template.lower())) for template in _FALSE_WHEN
}
_NOT_NAMES = frozenset("He She It One Someone Nobody X".split())
_PARAPHRASES = (
    (" also ", " "),
    (" isn't ", " is not "),
    (" cannot be ", " is not "),
    (" can't be ", " is not "),
    (" must not be ", " is not "),
    (" must be ", " is "),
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
            first = match["a"].capitalize()
            people = (first, match["b"].capitalize()) if "{b}" in template else (first,)
            return Sentence(template, people, match["state"])
    return None


@functools.cache
def _false_rows(template: str, columns: tuple[int, ...], width: int) -> int:
    """The rows in which a sentence is false, given its people's columns in a table of `width` facts."""
    true_in = inference.membership_masks(width)
    rows = 0
    for values in _FALSE_WHEN[template]:
        matching = (1 << 2**width) - 1
        for column, value in zip(columns, values, strict=True):
            matching &= true_in[column] if value else ~true_in[column]
        rows |= matching
    return rows


class TruthTable(inference.Checker[Sentence]):
    """One row for each way that the facts in `sentences` could turn out. A set of rows is one integer's bits."""

    def __init__(self, sentences: Sequence[Sentence]) -> None:
        atoms: dict[tuple[str, str], int] = {}
        columns = {}
        for each in sentences:
            columns[each] = tuple([atoms.setdefault((person, each.state), len(atoms)) for person in each.people])
        self._atoms = atoms
        self._false_in = {sentence: _false_rows(sentence.template, at, len(atoms)) for sentence, at in columns.items()}

    def _counter_rows(self, premises: Sequence[Sentence], conclusion: Sentence) -> int:
        rows = self._false_in[conclusion]
        for premise in premises:
            rows &= ~self._false_in[premise]
        return rows

    def entails(self, premises: Sequence[Sentence], conclusion: Sentence) -> bool:
        return not self._counter_rows(premises, conclusion)

    def counter_example(self, premises: Sequence[Sentence], conclusion: Sentence) -> str:
        row = self._counter_rows(premises, conclusion).bit_length() - 1
        facts = [f"{person} is {'' if row >> at & 1 else 'not '}{state}" for (person, state), at in self._atoms.items()]
        return f"{', '.join(facts)}. The premises are true then, and your conclusion is false."


def entails(premises: Sequence[Sentence], conclusion: Sentence) -> bool:
    return TruthTable([*premises, conclusion]).entails(premises, conclusion)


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
    *steps, answer = (f"{_fact(people[index], state, values[index])}." for index in range(1, length + 1))
    return Problem(inference.write_question(premises, needs_all=level >= 4), answer, tuple(steps))


def judge_sentence(question: str, completion: str) -> Step:
    premises, needs_all = inference.read_question(question, parse)
    said = inference.read_conclusion(completion)
    for paraphrase, plain in _PARAPHRASES:
        said = said.replace(paraphrase, plain)
    conclusion = parse(said)
    # A rule is no answer: any known fact could be weakened into a true one.
    if conclusion is None or len(conclusion.people) > 1 or conclusion.people[0] in _NOT_NAMES:
        state = premises[0].state
        return Step(malformed(f"Answer with one fact about one person, by name: 'X is {state}' or 'X is not {state}'."))
    if not any(conclusion.people[0] in people and conclusion.state == state for _, people, state in premises):
        reason = f"The premises do not say whether {conclusion.people[0]} is {conclusion.state}."
        return Step(wrong(reason, str(conclusion)))
    table = TruthTable([*premises, conclusion])
    return table.judge(premises, conclusion, needs_all, str(conclusion), conclusion.people)


def guesses(question: str, answer: str) -> dict[str, str]:
    """Both facts about the person that the conclusion is about."""
    _, (person,), state = inference.read_reference(answer, parse)
    return {str(_fact("X", "...", holds)): f"{_fact(person, state, holds)}." for holds in (True, False)}


FAMILY = inference.LogicFamily("propositional", generate, judge_sentence, guesses)
