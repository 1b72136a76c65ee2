"""Find what a file's hold-out cannot show: rows that training nearly repeats, and categories that it lacks."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from verigrad.envs.sources.row_reader import words_of
from verigrad.envs.sources.task_file import TaskFile
from verigrad.types import Finding, Split
from verigrad.util.errors import first_few

# A large file is judged by a sample, so that this takes about a second.
_HELD_BACK_ROWS, _TRAINING_ROWS, _CHARACTERS = 500, 20_000, 5_000_000


def coverage_findings(files: Sequence[TaskFile]) -> Iterator[Finding]:
    """Report near-duplicates and missing categories. Neither is an alarm, since either may be just what is wanted."""
    training = [row for file in files for row in _sample(file, "train", _TRAINING_ROWS // len(files))]
    for file in files:
        yield from _near_duplicate_findings(file, training)
        yield from _missing_categories(file)


def _sample(file: TaskFile, split: Split, count: int) -> list[tuple[str, str]]:
    """The place and the question of rows from all over a split."""
    members = file.rows_in(split)
    rows = []
    characters = 0
    for index in members[np.argsort(file.keys[members], kind="stable")[:count]].tolist():
        question = file.rows[index]["question"]
        rows.append((file.rows.place(index), question))
        characters += len(question)
        if characters > _CHARACTERS:
            break
    return rows


def _near_duplicate_findings(file: TaskFile, training: Sequence[tuple[str, str]]) -> Iterator[Finding]:
    held = {split: _sample(file, split, _HELD_BACK_ROWS) for split in ("holdout", "validation")}
    rows = [*held["holdout"], *held["validation"]]
    twins = near_duplicates([question for _, question in rows], [question for _, question in training])
    if not twins:
        return
    in_holdout = sum(place < len(held["holdout"]) for place in twins)
    first = min(twins)
    yield Finding(
        "near_duplicates",
        f"{file.name}: held-back rows have near-duplicates in training.",
        f"Of those compared, {in_holdout:,} of {len(held['holdout']):,} hold-out rows and "
        f"{len(twins) - in_holdout:,} of {len(held['validation']):,} validation rows differ from a training row "
        f"only in numbers and a few words, as {rows[first][0]} does from {training[twins[first]][0]}.",
        "A gain on them may not carry over to other wordings. To test that, name a `holdout:` file.",
        alarm=False,
    )


def _missing_categories(file: TaskFile) -> Iterator[Finding]:
    categories = np.asarray(file.rows.categories)
    trained, held = (set(categories[file.rows_in(split)].tolist()) for split in ("train", "holdout"))
    missing = sorted(
        name for name, number in file.rows.category_numbers.items() if number in trained and number not in held
    )
    if not (missing and held):
        return
    yield Finding(
        "categories",
        f"{file.name}: some categories have no hold-out row.",
        f"These are trained on and never scored: {first_few(missing)}.",
        "Add rows to them, or raise the source's holdout_share.",
        alarm=False,
    )


_NUMBER = re.compile(r"\d+(?:[.,]\d+)*")
# Two questions are alike if each has at most this many words of its own, or this share of its words.
_FEW_WORDS, _SMALL_SHARE = 3, 0.15


def near_duplicates(held_back: Sequence[str], trained_on: Sequence[str]) -> dict[int, int]:
    """For each held-back question that differs from a trained one only in numbers and a few words, that one's place."""
    places = defaultdict(list)
    sizes = np.zeros(len(trained_on), np.int64)
    for place, question in enumerate(trained_on):
        words = _vocabulary(question)
        sizes[place] = len(words)
        for word in words:
            places[word].append(place)
    questions_with = {word: np.array(found) for word, found in places.items()}

    twins = {}
    for place, question in enumerate(held_back):
        words = _vocabulary(question)
        shared = np.zeros_like(sizes)
        for word in words & questions_with.keys():
            shared[questions_with[word]] += 1
        own = np.maximum(sizes, len(words)) - shared
        is_alike = (own <= max(_FEW_WORDS, _SMALL_SHARE * len(words))) & (shared >= 2 * own) & (shared > 0)
        if is_alike.any():
            twins[place] = int(np.where(is_alike, own, own.max() + 1).argmin())
    return twins


def _vocabulary(question: str) -> set[str]:
    return set(words_of(_NUMBER.sub("0", question)))
