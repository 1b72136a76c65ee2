"""Changes that people make to a question without meaning to change its answer. Each may leave it as it was."""

import re
from collections.abc import Callable
from random import Random

_WORD = re.compile(r"\b[^\W\d_]{4,}\b")
_BETWEEN_SENTENCES = re.compile(r"(?<=[.?!])(\s+)(?=[A-Z\[])")
_WORDS_A_TYPO = 10
_ASIDES = (
    "The weather was mild last week.",
    "My train leaves in an hour.",
    "The library closes early on Sundays.",
    "Someone left a window open.",
    "The coffee here is rather good.",
    "It has been a long day.",
)


def typos(question: str, answer: str, rng: Random) -> str:
    """A letter swapped, dropped or doubled in one word of ten. The answer's words and their forms are spared."""
    needed = set(re.findall(r"\w{3,}", answer.lower()))
    # LaTeX's commands are no words.
    words = [word for word in _WORD.finditer(question) if question[word.start() - 1] != "\\"]
    words = [word for word in words if not any(_share_a_stem(word[0].lower(), each) for each in needed)]
    count = min(len(words), max(1, len(question.split()) // _WORDS_A_TYPO))
    for word in sorted(rng.sample(words, count), key=lambda word: -word.start()):
        at = rng.randrange(word.start() + 1, word.end() - 1)
        first, second = question[at], question[at + 1]
        slips = [second, first * 2 + second, *([second + first] if first != second else [])]
        question = question[:at] + rng.choice(slips) + question[at + 2 :]
    return question


def _share_a_stem(first: str, second: str) -> bool:
    """As "carry" and "carries" do."""
    stem = min(len(first), len(second)) - 1
    return first[:stem] == second[:stem]


def case(question: str, answer: str, rng: Random) -> str:
    return question.lower()


def reordered(question: str, answer: str, rng: Random) -> str:
    """The statements before the first question mark's sentence, last first."""
    parts = _BETWEEN_SENTENCES.split(question)
    asking = next((index for index, part in enumerate(parts) if part.endswith("?")), 0)
    parts[:asking:2] = parts[:asking:2][::-1]
    return "".join(parts)


def irrelevant(question: str, answer: str, rng: Random) -> str:
    """An aside before one of its sentences."""
    at = rng.choice([0, *(gap.end() for gap in _BETWEEN_SENTENCES.finditer(question))])
    return f"{question[:at]}{rng.choice(_ASIDES)} {question[at:]}"


REWORDINGS: dict[str, Callable[[str, str, Random], str]] = {
    each.__name__: each for each in (typos, case, reordered, irrelevant)
}
