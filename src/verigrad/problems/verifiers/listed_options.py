"""Read the options that a multiple-choice question lists."""

import re
import string

_LABELS = (
    re.compile(r"^[ \t]{0,9}(?:[-*] )?\*{0,2}[(\[]?([A-Z])(?:[)\]]|[.:](?=[ *]))\*{0,2} *", re.MULTILINE),
    re.compile(r"(?<!\S)\(?([A-Z])[.):] +"),
    # As competition problems are typeset: \textbf{(A)}\ 12 \qquad
    re.compile(r"\\(?:text|math)[a-z]{0,2} ?\{ ?\(([A-Z])\)[\\ ]{0,3}\}[\\ ]?(?![a-z])"),
    re.compile(r"^[ \t]{0,9}\(?([a-z])[.)] +", re.MULTILINE),
)


def options_of(question: str) -> dict[str, str]:
    """Each option's text by its letter. They run from A, on lines of their own or else in a row."""
    for label in _LABELS:
        marks = _last_run(list(label.finditer(question)))
        if marks:
            ends = [*(mark.start() for mark in marks[1:]), None]
            texts = (question[mark.end() : end].partition("\n")[0] for mark, end in zip(marks, ends, strict=True))
            return {mark[1].upper(): _trimmed(text) for mark, text in zip(marks, texts, strict=True)}
    return {}


def _last_run(marks: list[re.Match[str]]) -> list[re.Match[str]]:
    """The last labels that go A, B and so on, since solved examples may come before the question."""
    last: list[re.Match[str]] = []
    run: list[re.Match[str]] = []
    for mark in marks:
        letter = mark[1].upper()
        if letter == "A":
            run = [mark]
        elif run and string.ascii_uppercase.index(letter) == len(run):
            run.append(mark)
            last = run
    return last


def _trimmed(text: str) -> str:
    text = text.replace("\\qquad", "").strip()
    return text.rstrip(",;?. ").removeprefix("$").removesuffix("$") or text
