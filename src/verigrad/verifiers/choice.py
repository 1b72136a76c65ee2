"""The `choice` verifier: the stated answer names one option, by its letter or its text."""

import re
import string
from collections.abc import Mapping
from typing import Any

from verigrad.verifiers.stated import accepted_answers, boxes, stated_answer
from verigrad.verifiers.verdict import Verdict, malformed, right, wrong

_OPTION_LABEL = re.compile(r"(?<!\S)\(?([A-Z])[.):] +")
# "A bird" is a phrase, and "A." or "A" alone is a letter.
_LETTER = re.compile(r"(?:(?:option|choice) )?\(?([a-z])(?:[.):,]|$| because\b)", re.IGNORECASE)
_ANOTHER_LETTER = re.compile(r"(?:[,/;]|\b(?:or|and))\s*\(?([A-Z])\b(?! [a-z])|(?<!\S)\(?([A-Z])[.)](?!\S)")


def _plain(text: str) -> str:
    return " ".join(text.casefold().split()).strip("*_ ").removesuffix(".")


def _options(question: str) -> dict[str, str]:
    """By letter, as the question lists them from A."""
    _, *pieces = _OPTION_LABEL.split(question)
    options: dict[str, str] = {}
    for letter, text in zip(pieces[::2], pieces[1::2], strict=True):
        if letter == "A":
            options = {}
        if letter == string.ascii_uppercase[len(options) % 26]:
            options[letter] = _plain(text.strip().partition("\n")[0].rstrip(",;?"))
    return options if len(options) > 1 else {}


def _letter_of(text: str, options: dict[str, str]) -> str | None:
    line = text.strip().partition("\n")[0].replace("*", "").strip()
    if not (match := _LETTER.match(line)):
        return next((letter for letter, option in options.items() if option == _plain(line)), None)
    letter, rest = match[1].upper(), line[match.end(1) :].partition(" because")[0]
    if _plain(rest.lstrip(".):, ")) == options.get(letter):
        return letter
    others = {first or second for first, second in _ANOTHER_LETTER.findall(rest)} - {letter}
    return None if others & set(options or string.ascii_uppercase) else letter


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
