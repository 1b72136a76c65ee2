"""Choose a file's solved examples so that between them they show each kind of answer."""

import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from statistics import median_low
from typing import NamedTuple

from verigrad.envs.sources.code_rows import row_tests
from verigrad.problems.task_source import EXAMPLES_SEED, Source, TaskSource
from verigrad.problems.verifiers.cells import row_of
from verigrad.types import Task

_SURVEYED = 1000
# Answers are labels if each comes so many times on average. More numbers than this are the results of sums.
_ROWS_A_LABEL, _MOST_NUMBERS = 4, 30
# A word recurs if so many rows, and this share of them, need it.
_LEAST_ROWS, _LEAST_SHARE = 3, 0.02
# A row is too long to show if it has so many times the characters of the median row, and so many more.
_TIMES_THE_MEDIAN, _SPARE_CHARACTERS = 4, 1000
# Another spelling of an answer is a slip if the commonest one has over so many times its rows.
_ROWS_A_SLIP = 4
_WORD = re.compile(r"[^\W\d]\w+")


class Trait(NamedTuple):
    """What an example can show: a category, a label, or a word that answers need and questions do not give."""

    kind: str
    name: str


def survey(source: Source, rows: int) -> list[Task]:
    """Distinct training tasks of a file that has so many training `rows`. They are the same for every seed."""
    return TaskSource([source], [1]).take("train", EXAMPLES_SEED, min(rows, _SURVEYED))


def is_solved(task: Task) -> bool:
    return bool(task["answer"] or task.get("transcript"))


def fit_to_show(tasks: Iterable[Task]) -> list[Task]:
    """The solved tasks, less any that is far longer than the others, since an example is in every prompt."""
    solved = list(filter(is_solved, tasks))
    parts = ("question", "answer", "reasoning_steps", "transcript")
    sizes = [sum(len(task.get(part) or "") for part in parts) for task in solved]
    most = _TIMES_THE_MEDIAN * median_low(sizes or [0]) + _SPARE_CHARACTERS
    return [task for task, size in zip(solved, sizes, strict=True) if size <= most]


def covering_examples(tasks: Sequence[Task], count: int) -> list[Task]:
    return [task for task, _ in itertools.islice(in_covering_order(tasks), count)]


def in_covering_order(tasks: Sequence[Task]) -> Iterator[tuple[Task, set[Trait]]]:
    """Each solved task, with the traits that neither it nor any before it shows.

    The next has a new answer if any does, and shows the most that is new, categories and labels first. Once all are
    shown, they count as new again, so that the examples stay balanced.
    """
    left = _usually_spelled(fit_to_show(tasks))
    traits = _traits_of(left)
    rows = Counter(trait for own in traits for trait in own)
    never_shown, wanted = set(rows), set[Trait]()

    answers: set[str | None] = set()

    def worth(index: int) -> tuple[bool, int, int]:
        new = traits[index] & wanted
        of_kinds = sum(rows[each] for each in new if each.kind != "word")
        return left[index]["answer"] not in answers, of_kinds, sum(rows[each] for each in new)

    while left:
        wanted = wanted or set().union(*traits)
        best = max(range(len(left)), key=worth)
        shown = traits.pop(best)
        answers.add(left[best]["answer"])
        wanted, never_shown = wanted - shown, never_shown - shown
        yield left.pop(best), never_shown


def _usually_spelled(tasks: Sequence[Task]) -> list[Task]:
    """Without slips such as "RETURNS." among "returns", each of which would be shown as a label of its own."""

    def plain(answer: str) -> str:
        return unicodedata.normalize("NFKC", answer).casefold().rstrip(".")

    rows = Counter(task["answer"] for task in tasks)
    most = {plain(answer): count for answer, count in reversed(rows.most_common())}
    return [task for task in tasks if _ROWS_A_SLIP * rows[task["answer"]] >= most[plain(task["answer"])]]


def _traits_of(tasks: Sequence[Task]) -> list[set[Trait]]:
    answers = [task["answer"] or "" for task in tasks]
    numbers = [answer for answer in set(answers) if not _words(answer)]
    if tasks and row_tests(row_of(tasks[0])):
        # A program's words are no kinds of answer, and the longest programs would show the most of them.
        of_answers = [set[Trait]() for _ in tasks]
    elif len(set(answers)) <= len(tasks) / _ROWS_A_LABEL and len(numbers) <= _MOST_NUMBERS:
        of_answers = [{Trait("label", answer)} for answer in answers]
    else:
        needed = Counter(word for task in tasks for word in _words(task["answer"]) - _words(task["question"]))
        recurring = {word for word, count in needed.items() if count >= max(_LEAST_ROWS, _LEAST_SHARE * len(tasks))}
        words = [{Trait("word", word) for word in _words(answer) & recurring} for answer in answers]
        # Answers that have none, such as those copied from the question, are a kind too.
        of_answers = [own or {Trait("other", "")} for own in words]
    return [own | {Trait("category", task["category"])} for task, own in zip(tasks, of_answers, strict=True)]


def _words(text: str | None) -> set[str]:
    return set(_WORD.findall((text or "").casefold()))
