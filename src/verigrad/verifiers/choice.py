"""The `choice` verifier: the stated answer names one option, by its letter or its text."""

import re
import string
from collections.abc import Mapping
from typing import Any

from verigrad.verifiers.stated import accepted_answers, boxes, stated_answer
from verigrad.verifiers.verdict import Verdict, malformed, right, wrong

_LABEL_ON_A_LINE = re.compile(r"^[ \t]*\(?([A-Z])[.):] +", re.MULTILINE)
_LABEL_IN_A_ROW = re.compile(r"(?<!\S)\(?([A-Z])[.):] +")
# "A bird" is a phrase, and "A." or "A" alone is a letter.
_LETTER = re.compile(r"(?:(?:option|choice) )?\(?([a-z])(?:[.):,]|$| because\b)", re.IGNORECASE)
_ANOTHER_LETTER = re.compile(r"(?:[,/;]|\b(?:or|and))\s*\(?([A-Za-z])(?![\w']| [a-z]{3})|(?<!\S)\(?([A-Z])[.)](?!\S)")


def _plain(text: str) -> str:
    return " ".join(text.casefold().split()).strip("*_ ").removesuffix(".")


def _options(question: str) -> dict[str, str]:
    """By letter, as the question lists them from A: on lines of their own, or else in a row."""
    for label in (_LABEL_ON_A_LINE, _LABEL_IN_A_ROW):
        marks: list[re.Match[str]] = []
        for mark in label.finditer(question):
            marks = [] if mark[1] == "A" else marks
            marks += [mark] if mark[1] == string.ascii_uppercase[len(marks) % 26] else []
        if len(marks) > 1:
            ends = [*(mark.start() for mark in marks[1:]), None]
            texts = (question[mark.end() : end].partition("\n")[0] for mark, end in zip(marks, ends, strict=True))
            return {mark[1]: _plain(text.rstrip(",;? ")) for mark, text in zip(marks, texts, strict=True)}
    return {}


def _letter_of(text: str, options: dict[str, str]) -> str | None:
    line = text.strip().partition("\n")[0].replace("*", "").strip()
    letter_of_text = {option: letter for letter, option in options.items()}
    if not (match := _LETTER.match(line)):
        return letter_of_text.get(_plain(line))
    letter, rest = match[1].upper(), line[match.end(1) :].partition(" because")[0]
    if (said := _plain(rest.lstrip(".):, "))) and said in letter_of_text:
        return letter if options.get(letter) == said else None
    others = {(first or second).upper() for first, second in _ANOTHER_LETTER.findall(rest)} - {letter}
    return None if others & set(options or string.ascii_uppercase) else letter


def is_multiple_choice(task: Mapping[str, Any]) -> bool:
    """Whether the task's answer is one of the options that its question lists, or a letter in brackets."""
    options = _options(task.get("question") or "")
    answers = accepted_answers(task)
    if not options:
        return all(re.fullmatch(r"\([A-Z]\)", answer) for answer in answers)
    return all(_letter_of(answer, options) in options for answer in answers)


def verify(task: Mapping[str, Any], completion: str) -> Verdict:
    options = _options(task.get("question") or "")
    accepted = [_letter_of(answer, options) for answer in accepted_answers(task)]
    if None in accepted or (options and not options.keys() >= set(accepted)):
        raise ValueError(f"the answer '{task['answer']}' is neither the letter nor the text of one of the options")
    text = stated_answer(completion)
    letter = _letter_of(", ".join(box.content for box in boxes(text)) or text, options)
    if letter is None or (options and letter not in options):
        return malformed(f"Answer with the letter of one option{': ' if options else ''}{', '.join(options)}.")
    return right(f"{letter} is right.", letter) if letter in accepted else wrong(f"{letter} is not right.", letter)
