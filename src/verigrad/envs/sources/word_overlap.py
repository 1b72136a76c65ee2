"""Compare questions by their words."""

import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

# In scripts that put no spaces between words, each character counts as one.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W_{_UNSPACED}]+")
_NUMBER = re.compile(r"\d+(?:[.,]\d+)*")
# Two questions are alike if each has at most this many words of its own, or this share of its words.
_FEW_WORDS, _SMALL_SHARE = 3, 0.15


def words_of(text: str) -> list[str]:
    return _WORD.findall(text.casefold())


def near_duplicates(held_back: Sequence[str], trained_on: Sequence[str]) -> dict[int, int]:
    """For each held-back question that differs from a trained one only in numbers and a few words, that one's place."""
    if not trained_on:
        return {}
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
