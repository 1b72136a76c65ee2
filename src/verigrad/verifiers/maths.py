"""The `math` verifier. It finds the final answer, and math-verify decides whether that equals the task's."""

import functools
import itertools
import logging
import re
from collections.abc import Mapping
from typing import Any

import math_verify

from verigrad.verifiers.stated import accepted_answers, after_thinking, boxes
from verigrad.verifiers.verdict import Verdict, malformed, right, wrong

# It warns that its own time limit is off. That limit reads as a wrong answer, so the process's limit is used instead.
logging.getLogger("math_verify").setLevel(logging.ERROR)

_MARKED = re.compile(r"(?:^####|^A:|\banswer[ *]*:|\banswer is\b:?)[\s*]*(.+)", re.IGNORECASE | re.MULTILINE)
_SENTENCE_END = re.compile(r"(?<=[.?!])\s+|\n")
_BETWEEN_BOXES = re.compile(r"(?:[\s,;$.]|\\[()\[\]]|\bor\b|\band\b)*", re.IGNORECASE)
_IN_DOLLARS = re.compile(r"(?<!\\)\$+([^$]+)\$|\\[(\[](.+?)\\[)\]]")
_WORD = re.compile(r"(?<![\\\w{])[A-Za-z]{2,}")
_NUMBER = r"(?<![\w.])-?\$?\d*\.?\d+(?:,\d{3}(?!\d))*(?:\.\d+)?(?:/\d+)?"
_CANDIDATES = re.compile(rf"{_NUMBER}(?:(?:[,;]? (?:or|and) (?:maybe |perhaps )?|[,;]? |[,;]){_NUMBER})*")
_PLAIN_NUMBER = re.compile(r"-?[\d,]*\.?\d+")
_UNFINISHED_SUM = re.compile(r"\d\s*(?:[-+*]|\\times(?!\s*10\s*\^)|\\cdot|\u00d7)\s*\(?\d")
_IN_THOUSANDS = re.compile(r"-?\d{1,3}(?:[, ]\d{3})+(?:\.\d+)?")
_MIXED_FRACTION = re.compile(r"-?\d+ \d+/\d+")


def verify(task: Mapping[str, Any], completion: str) -> Verdict:
    accepted, given = accepted_answers(task), _final_answer(after_thinking(completion))
    if given in accepted:
        return right(f"{given} is right.", accepted[0])
    wants_number = all(map(_PLAIN_NUMBER.fullmatch, accepted))
    if not given or (wants_number and not re.search(r"\d", given)) or not _parse(given):
        return malformed("No final answer was found. Put it in \\boxed{}.")
    if wants_number and _UNFINISHED_SUM.search(given.rpartition("=")[2]):
        # math-verify would do the sum, and so reward a model that copies its question.
        return wrong(f"{given} is not worked out. Give the number.", given)
    # "What percentage...?" has answers such as 60.
    readings = {given, given.removesuffix("%").removesuffix("\\")}
    for answer, reading in itertools.product(accepted, readings):
        if math_verify.verify(_parse(answer), _parse(reading), timeout_seconds=None):
            return right(f"{given} is right.", accepted[0])
    return wrong(f"{given} is not right.", _spelling(given))


def _final_answer(text: str) -> str:
    """The last box, or else what follows the last marker, or else the last number. Alternatives stay a list."""
    if found := boxes(text):
        chosen = [found[-1].content]
        for later, earlier in itertools.pairwise(reversed(found)):
            if not _BETWEEN_BOXES.fullmatch(text, earlier.end, later.start):
                break
            chosen.insert(0, earlier.content)
        return ", ".join(dict.fromkeys(chosen))
    marked = _MARKED.findall(text)
    sentences = _SENTENCE_END.split(marked[-1])[:1] if marked else _SENTENCE_END.split(text)
    sentence = next((each for each in reversed(sentences) if re.search(r"[\d$\\]", each)), sentences[0])
    return _expression_in(sentence.strip(" *").removesuffix("."), is_marked=bool(marked))


def _expression_in(sentence: str, *, is_marked: bool) -> str:
    formulas = [first or second for first, second in _IN_DOLLARS.findall(sentence) if not _WORD.search(first)]
    if formulas and not re.search(r"\d", _IN_DOLLARS.sub("", sentence)):
        return (", ".join(formulas) if " or " in sentence else formulas[-1]).strip()
    if not _WORD.search(sentence) and not _CANDIDATES.fullmatch(sentence):
        return sentence
    if not (runs := _CANDIDATES.findall(sentence)):
        return sentence if is_marked or len(sentence.split()) == 1 else ""
    if re.search(r"\bor\b", sentence):
        runs = [" ".join(runs)]
    run = runs[0] if is_marked and "=" not in sentence else runs[-1]
    if _MIXED_FRACTION.fullmatch(run):
        return re.sub(r" (\d+)/(\d+)", r"\\frac{\1}{\2}", run)
    return ", ".join(dict.fromkeys(re.findall(_NUMBER, run))).replace("$", "")


@functools.lru_cache(maxsize=4096)
def _parse(expression: str) -> list[Any]:
    if _IN_THOUSANDS.fullmatch(expression):
        expression = re.sub("[, ]", "", expression)
    elif not _MIXED_FRACTION.fullmatch(expression):
        # math-verify would read "5 7" as their sum.
        expression = re.sub(r"^(\d+) +(?=\d)", r"\1, ", expression)
    return math_verify.parse(f"\\boxed{{{expression.strip('$')}}}", parsing_timeout=None)


def _spelling(expression: str) -> str:
    """One text for 18, 18.0 and $18, so that samples can vote."""
    value: Any = next(iter(_parse(expression)), expression)
    return f"{float(value):.12g}" if getattr(value, "is_Number", False) and abs(value) < 1e12 else expression
