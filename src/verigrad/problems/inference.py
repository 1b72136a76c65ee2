"""What the two logic families share: the question's frame, and when a conclusion counts."""

import functools
import itertools
import re
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, TypeVar

from verigrad.problems.family import first_sentence
from verigrad.problems.verifiers.verdict import right, wrong
from verigrad.types import Verdict

Claim = TypeVar("Claim")

MAX_TERMS = 10
_ASK = "What follows?"
_ASK_OF_ALL = "What follows from all of these together?"
_AFTERTHOUGHT = re.compile(r" (?:because|since) .*| (?:too|either|as well)(?=$|,? (?:because|since) )")


class Step(NamedTuple):
    """A verdict on one sentence, with what a step-by-step answer needs to know of it."""

    verdict: Verdict
    # A partial step is valid and needs more than one premise, but fewer than the question asks for.
    kind: Literal["conclusion", "partial", "trivial", "invalid"] = "invalid"
    # The terms, or the person.
    about: frozenset[str] = frozenset()


def steps_needed(question: str) -> int:
    """How many steps lead to the conclusion, if each takes in one more premise."""
    premises, needs_all = read_question(question, str)
    return len(premises) - 1 if needs_all else 1


def write_question(premises: Sequence[object], *, needs_all: bool) -> str:
    return " ".join([*(f"{premise}." for premise in premises), _ASK_OF_ALL if needs_all else _ASK])


def read_question(question: str, parse: Callable[[str], Claim | None]) -> tuple[list[Claim], bool]:
    """The premises, and whether the conclusion must rest on all of them."""
    *premises, ask = map(str.strip, " ".join(question.lower().split()).split("."))
    if len(premises) < 2 or ask not in (_ASK.lower(), _ASK_OF_ALL.lower()):
        raise ValueError(f"expected two or more premises and then '{_ASK}'")
    claims = []
    for premise in premises:
        claim = parse(premise)
        if claim is None:
            raise ValueError(f"the premise '{premise}' is not in this family's grammar")
        claims.append(claim)
    return claims, ask == _ASK_OF_ALL.lower()


def read_conclusion(completion: str) -> str:
    """The first sentence, without a closing "too" or a reason given after "because"."""
    return _AFTERTHOUGHT.split(first_sentence(completion), maxsplit=1)[0].removesuffix(",")


def judge_conclusion(
    premises: Sequence[Claim],
    conclusion: Claim,
    *,
    needs_all: bool,
    entails: Callable[[Sequence[Claim], Claim], bool],
    counter_example: Callable[[Sequence[Claim], Claim], str],
    extracted: str,
    about: Sequence[str],
) -> Step:
    """Pass a conclusion if it follows from the premises and could not be had from too few of them."""
    if not entails(premises, conclusion):
        reason = f"'{conclusion}' does not follow. Counter-example: {counter_example(premises, conclusion)}"
        return Step(wrong(reason, extracted))
    too_few = len(premises) - 1 if needs_all else 1
    if not any(entails(fewer, conclusion) for fewer in itertools.combinations(premises, too_few)):
        return Step(right(f"'{conclusion}' holds in every case where the premises do.", extracted), "conclusion")
    for premise in premises:
        if entails([premise], conclusion):
            reason = f"'{conclusion}' says no more than '{premise}'. Combine the premises."
            return Step(wrong(reason, extracted), "trivial")
    reason = f"'{conclusion}' follows from only some of the premises. Use all of them."
    return Step(wrong(reason, extracted), "partial", frozenset(about))


@functools.cache
def membership_masks(count: int) -> tuple[int, ...]:
    """For each of `count` properties, the bits of the 2**count combinations that have it."""
    if count > MAX_TERMS:
        raise ValueError(f"a question may have at most {MAX_TERMS} terms, not {count}")
    return tuple(sum(1 << kind for kind in range(2**count) if kind >> index & 1) for index in range(count))
