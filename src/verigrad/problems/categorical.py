"""A model checker for "all", "no" and "some" statements.

A kind of individual is the set of terms that it belongs to, and a set of kinds is one integer's bits.
As in traditional logic, every term has at least one member.
"""

import functools
from collections.abc import Sequence
from typing import Literal, NamedTuple

Mood = Literal["all", "no", "some", "some not"]

MAX_TERMS = 10
_OPPOSITE: dict[Mood, Mood] = {"all": "some not", "no": "some", "some": "no", "some not": "all"}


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


@functools.cache
def membership_masks(count: int) -> tuple[int, ...]:
    """For each of `count` properties, the bits of the 2**count combinations that have it."""
    if count > MAX_TERMS:
        raise ValueError(f"a question may have at most {MAX_TERMS} terms, not {count}")
    return tuple(sum(1 << kind for kind in range(2**count) if kind >> index & 1) for index in range(count))


class ModelChecker:
    """Decides inferences between statements about `terms`."""

    def __init__(self, terms: Sequence[str]) -> None:
        self._members = dict(zip(terms, membership_masks(len(terms)), strict=True))

    def _witnesses(self, premises: Sequence[Statement], conclusion: Statement) -> list[int]:
        """For each individual that must exist if the conclusion is false, the kinds that it could be."""
        members = self._members
        allowed = -1
        required = []
        denial = (_OPPOSITE[conclusion.mood], conclusion.subject, conclusion.predicate)
        for mood, subject, predicate in (*premises, denial):
            kinds = members[subject] & (members[predicate] if mood in ("no", "some") else ~members[predicate])
            if mood in ("all", "no"):
                allowed &= ~kinds
            else:
                required.append(kinds)
        return [kinds & allowed for kinds in (*required, *members.values())]

    def entails(self, premises: Sequence[Statement], conclusion: Statement) -> bool:
        return not all(self._witnesses(premises, conclusion))

    def counter_model(self, premises: Sequence[Statement], conclusion: Statement) -> list[list[str]]:
        """Individuals, each as the terms that it belongs to, that make the premises true and the conclusion false."""
        chosen = 0
        individuals = []
        for kinds in self._witnesses(premises, conclusion):
            if not kinds & chosen:
                first = kinds & -kinds
                chosen |= first
                individuals.append([term for term, members in self._members.items() if members & first])
        return individuals


def entails(premises: Sequence[Statement], conclusion: Statement) -> bool:
    return ModelChecker(terms_of([*premises, conclusion])).entails(premises, conclusion)
