"""What the two logic families share: the question's frame, when a conclusion counts, and answers in steps."""

import functools
import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from random import Random
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

from verigrad.problems.family import Family, Guesses, Problem, first_sentence, sentences
from verigrad.problems.verifiers.verdict import malformed, right, wrong
from verigrad.types import Verdict

Claim = TypeVar("Claim", contravariant=True)
Parsed = TypeVar("Parsed")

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


def read_reference(answer: str, parse: Callable[[str], Parsed | None]) -> Parsed:
    """The conclusion that a reference answer ends with, after any steps."""
    *_, last = sentences(answer)
    claim = parse(last)
    if claim is None:
        raise ValueError(f"the answer '{last}' is not in this family's grammar")
    return claim


class Checker(Protocol[Claim]):
    def entails(self, premises: Sequence[Claim], conclusion: Claim) -> bool: ...

    def counter_example(self, premises: Sequence[Claim], conclusion: Claim) -> str: ...

    def judge(
        self, premises: Sequence[Claim], conclusion: Claim, needs_all: bool, extracted: str, about: Sequence[str]
    ) -> Step:
        """Pass a conclusion if it follows from the premises and could not be had from too few of them."""
        if not self.entails(premises, conclusion):
            reason = f"'{conclusion}' does not follow. Counter-example: {self.counter_example(premises, conclusion)}"
            return Step(wrong(reason, extracted))
        too_few = len(premises) - 1 if needs_all else 1
        if not any(self.entails(fewer, conclusion) for fewer in itertools.combinations(premises, too_few)):
            return Step(right(f"'{conclusion}' holds in every case where the premises do.", extracted), "conclusion")
        for premise in premises:
            if self.entails([premise], conclusion):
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


class LogicFamily(Family):
    """A family whose conclusions may be reached in steps. `judge` takes a question and one sentence."""

    def __init__(
        self,
        name: str,
        generate: Callable[[Random, int], Problem],
        judge: Callable[[str, str], Step],
        guesses: Guesses | None = None,
    ) -> None:
        super().__init__(name, generate, lambda task, completion: judge(task["question"], completion).verdict, guesses)
        self.judge = judge


def step_by_step(family: Family, partial_credit: float) -> Family:
    """The same questions, with worked answers. A family that has no steps stays as it is."""
    if not isinstance(family, LogicFamily):
        return family

    def generate(rng: Random, level: int) -> Problem:
        question, answer, steps = family.generate(rng, level)
        return Problem(question, " ".join([*steps, answer]))

    return Family(family.name, generate, functools.partial(_verify_steps, family, partial_credit))


def _verify_steps(family: LogicFamily, partial_credit: float, task: Mapping[str, Any], completion: str) -> Verdict:
    """Read up to the first conclusion that passes or the first invalid step, so that guessing gains nothing."""
    settled: set[frozenset[str]] = set()
    faults: list[str] = []
    last = None
    for number, sentence in enumerate(sentences(completion), start=1):
        last = family.judge(task["question"], sentence)
        if last.kind == "conclusion":
            return last.verdict
        if last.kind != "partial":
            faults.append(f"Step {number}: {last.verdict.feedback}")
        elif last.about in settled:
            faults.append(f"Step {number}: it is about what an earlier step has settled.")
        else:
            settled.add(last.about)
        if last.kind == "invalid":
            break
    if last is None:
        return malformed("The answer is empty. Give one sentence for each step, and end with the conclusion.")

    premises, needs_all = read_question(task["question"], str)
    # Each step takes in one more premise.
    needed = len(premises) - 1 if needs_all else 1
    earned = min(len(settled), needed - 1)
    fault = faults[0] if faults else "The answer stops short of a conclusion that needs all the premises."
    if last.kind == "invalid" and len(faults) > 1:
        fault += f" Reading ended at s{faults[-1][1:]}"
    progress = f" {earned} of the {needed} steps needed are done." if needed > 1 else ""
    return replace(last.verdict, reward=partial_credit * earned / needed - 1, feedback=fault + progress)
