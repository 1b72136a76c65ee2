"""What task families are built from: how their tasks are drawn, and how an answer is found in a completion.

Only the first sentence counts. Whatever follows it is harmless, and listing every candidate is worth one guess.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from random import Random
from typing import NamedTuple

from verigrad.problems.task_source import OutOfTasksError, Slot, split_of
from verigrad.problems.verifiers.verdict import Verifier
from verigrad.types import Split, Task
from verigrad.util.hashing import derive_seed, digest

LEVELS = (1, 2, 3, 4, 5)
# A split holds at least an eighth of a level, so this many misses in a row means that it has run dry.
_PATIENCE = 2000


class Problem(NamedTuple):
    question: str
    # One completion that passes. Verifiers never read it: they work from the question.
    answer: str
    # The sentences that lead up to it, in a family that reasons.
    steps: tuple[str, ...] = ()


class GeneratedSource(ABC):
    """A source that makes its tasks up."""

    name: str

    @abstractmethod
    def make(self, rng: Random, level: int) -> tuple[str, Task]:
        """A task, after the hash that decides its split."""

    def how_to_get_more(self) -> str:
        return "add levels or rows"

    def tasks(self, split: Split, seed: int, slots: Iterator[Slot], exclude: Collection[str]) -> Iterator[Task]:
        """Distinct tasks without end."""
        name = self.name.rpartition(":")[2]
        seen = set(exclude)
        for found, slot in enumerate(slots):
            rng = Random(derive_seed(seed, split, name, slot.level, slot.position))
            made = (self.make(rng, slot.level) for _ in range(_PATIENCE))
            task = next((task for key, task in made if split_of(key) == split and task["id"] not in seen), None)
            if task is None:
                raise OutOfTasksError(
                    f"Level {slot.level} of {name} ran out of distinct {split} tasks after {found:,}. "
                    f"Ask for fewer tasks, or {self.how_to_get_more()}."
                )
            seen.add(task["id"])
            yield task


# The answers that take no reasoning, by the name of their form. It is given a task's question and its reference answer.
Guesses = Callable[[str, str], dict[str, str]]


@dataclass(frozen=True)
class Family(GeneratedSource):
    name: str
    generate: Callable[[Random, int], Problem]
    verify: Verifier
    guesses: Guesses | None = None

    def make(self, rng: Random, level: int) -> tuple[str, Task]:
        question, answer, _ = self.generate(rng, level)
        identity = task_id(question)
        return identity, {
            "id": identity,
            "question": question,
            "answer": answer,
            "category": self.name,
            "difficulty": level,
        }


def task_id(question: str) -> str:
    """A hash of a question, which does not depend on the order of its sentences."""
    return digest(sorted(re.split(r"(?<=[.?]) ", question)))


_LONGEST_ANSWER = 1000
_DECORATION = re.compile('[*_`"\u201c\u201d\ufeff]')
_LEAD_IN = re.compile(
    r"^(?:[\s>]|- |(?:final answer|answer|conclusion|question)\s*:"
    r"|(?:therefore|thus|hence|so|the answer is|it follows that|we can conclude that)\b[,:]?)*"
)
_NUMBERING = re.compile(r"(?<!\S)(?:step )?\d+[.):](?=\s)", re.IGNORECASE)
# A full stop between digits is a decimal point.
_END = re.compile(r"[.?!\n\r](?!(?<=\d\.)\d)")


def first_sentence(completion: str) -> str:
    """The first sentence in lower case, without a lead-in such as "Therefore," or its closing mark."""
    completion = completion.strip()
    text = _DECORATION.sub("", completion[:_LONGEST_ANSWER]).lower().replace("\u2019", "'")
    text = _LEAD_IN.sub("", text, count=1)
    sentence, *rest = _END.split(text, maxsplit=1)
    # The part that was not read could take back the part that was.
    if not rest and len(completion) > _LONGEST_ANSWER:
        return ""
    return " ".join(sentence.split())


def sentences(completion: str) -> Iterator[str]:
    """Each sentence in turn, without its number in a list, up to the same length as one answer."""
    *whole, unfinished = _END.split(_NUMBERING.sub("", completion.strip()[:_LONGEST_ANSWER]))
    pieces = whole if len(completion.strip()) > _LONGEST_ANSWER else [*whole, unfinished]
    return filter(None, (re.sub(r"^(?:then|next|finally),? ", "", first_sentence(piece)) for piece in pieces))


def capitalise(text: str) -> str:
    return text[:1].upper() + text[1:]
