"""The `math` verifier: math-verify decides whether the final answer equals the task's, but where it is too lenient."""

import functools
import logging
import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

import math_verify

from verigrad.verifiers.final_number import IN_THOUSANDS, MIXED_FRACTION, final_answer
from verigrad.verifiers.stated import accepted_answers
from verigrad.verifiers.verdict import Verdict, malformed, right, wrong

# It warns that its own time limit is off. That limit reads as a wrong answer, so the process's limit is used instead.
logging.getLogger("math_verify").setLevel(logging.ERROR)

_OPERATOR = re.compile(r"[\d)}]\s*(?:[-+*\u00d7\u00f7]|\\div|\\cdot|\\times(?!\s*10\s*\^))\s*[\d(\\]")
_DIVISION = re.compile(r"\d\s*/\s*\d|frac")
_ONE_WORD = re.compile(r"(?:\\\w+\{)?([A-Za-z]{3,})\}?")


def verify(task: Mapping[str, Any], completion: str) -> Verdict:
    accepted, given = accepted_answers(task), final_answer(completion)
    if given in accepted:
        return right(f"{given} is right.", accepted[0])
    numbers = [number for answer in accepted if (number := _plain_number(answer)) is not None]
    wants_number = len(numbers) == len(accepted)
    is_readable = bool(given) and (_plain_number(given) is not None or bool(_parse(given)))
    if not is_readable or (wants_number and not re.search(r"\d", given)):
        return malformed("No final answer was found. Put it in \\boxed{}.")
    if wants_number and _is_not_worked_out(given.rpartition("=")[2], numbers, task.get("question") or ""):
        return wrong(f"{given} is not worked out. Give the number.", given)
    # "What percentage...?" has answers such as 60.
    readings = {given, given.removesuffix("%").removesuffix("\\")}
    if any(_equal(answer, reading) for answer in accepted for reading in readings):
        return right(f"{given} is right.", accepted[0])
    return wrong(f"{given} is not right.", _spelling(given))


def _is_not_worked_out(given: str, wanted: list[Decimal], question: str) -> bool:
    """math-verify would do the sum, and so reward a model that copies its question."""
    is_whole = all(number == int(number) for number in wanted)
    is_copied = re.search(r"\^|!|sqrt|binom", given) and given.replace(" ", "") in question.replace(" ", "")
    return bool(_OPERATOR.search(given) or (is_whole and _DIVISION.search(given)) or is_copied)


def _equal(answer: str, given: str) -> bool:
    # It rounds to six places, and takes a word for a product of letters, so that "seat" would equal "east".
    if (number := _plain_number(answer)) is not None and (other := _plain_number(given)) is not None:
        return number == other
    if (word := _ONE_WORD.fullmatch(answer)) and (said := _ONE_WORD.fullmatch(given)):
        return word[1].lower() == said[1].lower()
    return bool(math_verify.verify(_parse(answer), _parse(given), timeout_seconds=None))


def _plain_number(text: str) -> Decimal | None:
    digits = re.sub("[, ]", "", text) if IN_THOUSANDS.fullmatch(text) else text
    return Decimal(digits) if re.fullmatch(r"-?[0-9]*\.?[0-9]+", digits) else None


@functools.lru_cache(maxsize=4096)
def _parse(expression: str) -> list[Any]:
    if (number := _plain_number(expression)) is not None:
        expression = f"{number:f}"
    elif not MIXED_FRACTION.fullmatch(expression):
        # It would read "5 7" as their sum.
        expression = re.sub(r"^(\d+) +(?=\d)", r"\1, ", expression)
    return math_verify.parse(f"\\boxed{{{expression.strip('$')}}}", parsing_timeout=None)


def _spelling(expression: str) -> str:
    """One text for 18, 18.0 and $18, so that samples can vote."""
    if (number := _plain_number(expression)) is not None:
        return f"{float(number):.12g}"
    value: Any = next(iter(_parse(expression)), expression)
    return f"{float(value):.12g}" if getattr(value, "is_Number", False) and abs(value) < 1e12 else expression
