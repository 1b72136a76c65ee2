"""What a task family provides, and the task that it makes."""

from collections.abc import Callable
from dataclasses import dataclass
from random import Random
from typing import NamedTuple, TypedDict

from verigrad.verifiers.verdict import Verifier

LEVELS = (1, 2, 3, 4, 5)


class Problem(NamedTuple):
    question: str
    # One completion that passes. Verifiers never read it: they work from the question.
    answer: str


class Task(TypedDict):
    id: str
    question: str
    answer: str
    category: str
    difficulty: int


@dataclass(frozen=True)
class Family:
    name: str
    generate: Callable[[Random, int], Problem]
    verify: Verifier
