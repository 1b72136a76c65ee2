"""Syllogisms: draw the strongest conclusion from "all", "no" and "some" premises.

Levels: 1, the four perfect forms in reading order; 2, the same in either order; 3, every valid form;
4, with an irrelevant premise; 5, a chain of three premises.
"""

import functools
import itertools
import re
from collections.abc import Sequence
from random import Random
from typing import Literal, NamedTuple, get_args

from verigrad.problems import inference, words
from verigrad.problems.family import Problem
from verigrad.problems.inference import Step
from verigrad.problems.verifiers.verdict import malformed, wrong
from verigrad.problems.words import plural

# The strongest first.
Mood = Literal["all", "no", "some", "some not"]

_OPPOSITE: dict[Mood, Mood] = {"all": "some not", "no": "some", "some": "no", "some not": "all"}
# Every term has a member, so each of these follows from the stronger mood, with the terms in either order.
_STRONGER: dict[Mood, Mood] = {"some": "all", "some not": "no"}


class Statement(NamedTuple):
    mood: Mood
    subject: str
    predicate: str

    def __str__(self) -> str:
        if self.mood == "some not":
            return f"Some {self.subject} are not {self.predicate}"
        return f"{self.mood.capitalize()} {self.subject} are {self.predicate}"

    def denied(self) -> "Statement":
        return Statement(_OPPOSITE[self.mood], self.subject, self.predicate)


def terms_of(statements: Sequence[Statement]) -> list[str]:
    return list(dict.fromkeys([term for statement in statements for term in statement[1:]]))


class ModelChecker(inference.Checker[Statement]):
    """Decides inferences between statements about `terms`. As in traditional logic, every term has a member.

    A kind of individual is the set of terms that it belongs to, and a set of kinds is one integer's bits.
    """

    def __init__(self, terms: Sequence[str]) -> None:
        self._members = dict(zip(terms, inference.membership_masks(len(terms)), strict=True))

    def _witnesses(self, premises: Sequence[Statement], conclusion: Statement) -> list[int]:
        """For each individual that must exist if the conclusion is false, the kinds that it could be."""
        members = self._members
        allowed = -1
        required = []
        for mood, subject, predicate in (*premises, conclusion.denied()):
            kinds = members[subject] & (members[predicate] if mood in ("no", "some") else ~members[predicate])
            if mood in ("all", "no"):
                allowed &= ~kinds
            else:
                required.append(kinds)
        return [kinds & allowed for kinds in (*required, *members.values())]

    def entails(self, premises: Sequence[Statement], conclusion: Statement) -> bool:
        return not all(self._witnesses(premises, conclusion))

    def is_hedged(self, premises: Sequence[Statement], conclusion: Statement) -> bool:
        """Whether the premises give a stronger statement about the same two terms."""
        mood, first, second = conclusion
        if mood not in _STRONGER:
            return False
        stronger = (Statement(_STRONGER[mood], *pair) for pair in ((first, second), (second, first)))
        return any(self.entails(premises, statement) for statement in stronger)

    def counter_example(self, premises: Sequence[Statement], conclusion: Statement) -> str:
        """Describe individuals that make the premises true and the conclusion false."""
        chosen = 0
        individuals = []
        for kinds in self._witnesses(premises, conclusion):
            if not kinds & chosen:
                first = kinds & -kinds
                chosen |= first
                terms = [term for term, members in self._members.items() if members & first]
                individuals.append(f"one who is only among the {' and the '.join(terms)}")
        return f"a world with just {'; '.join(individuals)}. The premises are true there, and your conclusion is false."


def entails(premises: Sequence[Statement], conclusion: Statement) -> bool:
    return ModelChecker(terms_of([*premises, conclusion])).entails(premises, conclusion)


_GROUPS = [plural(noun) for noun in words.PEOPLE]
_STATEMENT = re.compile(
    r"(not all|not every|all|every|each|none|no|some|at least one) (?:of )?(?:the )?(\S++(?: \S++)*?)"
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
    if not match:
        return None
    quantifier, subject, negation, predicate = match.groups()
    mood = _MOODS.get((quantifier, bool(negation)))
    return Statement(mood, subject, predicate) if mood else None


def _in_one_number(statements: list[Statement]) -> tuple[list[Statement], list[str]]:
    """The statements and their terms, with "a poet" and "poets" as one term where both occur."""
    terms = terms_of(statements)
    plurals = {term: plural(term) for term in terms if plural(term) in terms}
    statements = [Statement(mood, plurals.get(a, a), plurals.get(b, b)) for mood, a, b in statements]
    return statements, terms_of(statements)


def _as_in(terms: Sequence[str], word: str) -> str:
    """The term that `word` names, in either number, or else `word` itself."""
    if word in terms:
        return word
    many = plural(word)
    return next((term for term in terms if term == many or plural(term) == word), word)


def _statements_about(first: str, second: str) -> list[Statement]:
    return [Statement(mood, *pair) for mood in get_args(Mood) for pair in ((first, second), (second, first))]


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


@functools.cache
def _middle_step(form: _Form) -> _Form:
    """For a chain of three: what two of its premises give, which with the third gives the conclusion."""
    if len(form) < 4:
        return ()
    first, middle, last, conclusion = form
    ways = [([first, middle], last, ("0", "2")), ([middle, last], first, ("1", "3"))]
    return next(
        (step,)
        for pair, third, ends in ways
        for step in _statements_about(*ends)
        if entails(pair, step) and entails([step, third], conclusion)
    )


def generate(rng: Random, level: int) -> Problem:
    groups = rng.sample(_GROUPS, 5)
    form = rng.choice(_perfect_forms() if level <= 2 else _valid_forms(3 if level == 5 else 2))
    worked = (*form, *_middle_step(form))
    named = [Statement(mood, groups[int(a)], groups[int(b)]) for mood, a, b in worked]
    *premises, conclusion = named[: len(form)]
    steps = tuple(f"{step}." for step in named[len(form) :])
    if level == 4:
        premises.append(rng.choice(_statements_about(groups[3], groups[4])))
    if level >= 2:
        rng.shuffle(premises)
    return Problem(inference.write_question(premises, needs_all=level == 5), f"{conclusion}.", steps)


def judge_sentence(question: str, completion: str) -> Step:
    premises, needs_all = inference.read_question(question, parse)
    premises, terms = _in_one_number(premises)

    said = parse(inference.read_conclusion(completion))
    named = [_as_in(terms, term) for term in said[1:]] if said else []
    if said is None or set(named).isdisjoint(terms) or any(" " in term and term not in terms for term in named):
        forms = "'All X are Y', 'No X are Y', 'Some X are Y' or 'Some X are not Y'"
        return Step(malformed(f"Answer with one sentence about two groups in the premises: {forms}."))
    for term in named:
        if term not in terms:
            return Step(wrong(f"The premises say nothing about {term}.", str(said)))
    conclusion = Statement(said.mood, *named)
    # "No" and "some" statements mean the same with their terms swapped.
    extracted = str(Statement(said.mood, *sorted(named)) if said.mood in ("no", "some") else conclusion)
    checker = ModelChecker(terms)
    step = checker.judge(premises, conclusion, needs_all, extracted, named)
    if step.kind == "conclusion" and checker.is_hedged(premises, conclusion):
        # It ends an answer in steps too, or "some" could be tried before every "all".
        return Step(wrong(f"'{conclusion}' follows, but so does something stronger about these two groups.", extracted))
    return step


def guesses(question: str, answer: str) -> dict[str, str]:
    """Every statement about the conclusion's two terms. X is the one that the question names first."""
    premises, _ = inference.read_question(question, parse)
    terms = sorted(inference.read_reference(answer, parse)[1:], key=terms_of(premises).index)
    forms = zip(_statements_about("X", "Y"), _statements_about(*terms), strict=True)
    return {str(form): f"{statement}." for form, statement in forms}


FAMILY = inference.LogicFamily("syllogism", generate, judge_sentence, guesses)
