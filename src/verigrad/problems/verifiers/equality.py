"""Whether two formulas are equal. math-verify decides, and each exception here is a wrong answer that it would pay."""

import dataclasses
import functools
import logging
import math
import re
from typing import Any

import math_verify

from verigrad.problems.verifiers.notation import SCALE, plain_number, scaled, split_unit

# It warns that its own time limit is off. That limit reads as a wrong answer, so the process's limit is used instead.
logging.getLogger("math_verify").setLevel(logging.ERROR)

# Only its LaTeX reader is used, since its other one hands text to Python's eval.
_KEEPING_UNITS = dataclasses.replace(math_verify.LatexExtractionConfig().normalization_config, units=False)
_READER = [math_verify.LatexExtractionConfig(boxed_match_priority=0, normalization_config=_KEEPING_UNITS)]
# The library's defaults.
_DECIMAL_PLACES = 6
_PRECISION = 15

_CLOCK_TIME = re.compile(r"0?(\d{1,2}:[0-5]\d(?::[0-5]\d)?) ?(?:([ap])\.? ?m\.?)?", re.IGNORECASE)
_LONG_RATIO = re.compile(r"[1-9]\d{0,20}(?::\d{1,20}){2,}")
_BASE = re.compile(r"(?<=\d)_\{? ?(\d+)")
_RELATION = re.compile(r"[=<>≤≥]|\\(?:[lg]eq?|neq?|in|[lg]t)\b")
_HUGE_POWER = re.compile(r"\^\{ ?-?\d{5}")
_DECIMAL_COMMA = re.compile(r"-?\d+,\d+")
_REPEATING = re.compile(r"(\d{0,20})\.(\d{0,20})\\(?:overline|bar)\{(\d{1,20})\}")


def equal(reference: str, given: str, question: str = "") -> bool:
    """Whether a formula equals the reference. Either may have a unit, a percent sign or a word such as "million"."""
    if reference == given:
        return True
    wanted_time = _CLOCK_TIME.fullmatch(reference)
    if wanted_time and not re.search(r"\b(?:ratio|odds)\b", question, re.IGNORECASE):
        return _same_time(wanted_time, _CLOCK_TIME.fullmatch(given))
    if _LONG_RATIO.fullmatch(reference):
        return _same_proportions(reference, result_of(given))
    wanted_bases, bases = _BASE.findall(reference), _BASE.findall(given)
    if len({*wanted_bases, *bases}) > 1 and wanted_bases != bases:
        return False
    wanted, wanted_unit = split_unit(scaled(reference), is_reference=True)
    for reading in _readings(given, wanted, question):
        value, unit = split_unit(reading)
        if unit.conflicts_with(wanted_unit):
            return False
        if _equal_shares(wanted, value) or (value != reading and _equal_shares(wanted, reading)):
            return True
    return False


def result_of(given: str) -> str:
    """The 12 of "x = 3 + 9 = 12". A list of equations, an inequality, or a false "11 = 12" stays whole."""
    sides = re.split(r"(?<![<>!])=", given)
    numbers = {plain_number(side) for side in sides}
    is_false = len(numbers) > 1 and None not in numbers
    is_list = len(sides) > 2 and any(re.search(r"[,;](?!\d{3})", side) for side in sides[1:-1])
    return given if is_false or is_list else sides[-1].strip()


def _readings(given: str, wanted: str, question: str) -> list[str]:
    """What a formula can mean as an answer to this question."""
    if not _RELATION.search(wanted):
        given = result_of(given)
        if all(plain_number(side) is not None for side in given.split("=")) and "=" in given:
            return []
    readings = [scaled(given)]
    # "How many million...?" has answers such as 5.
    scale = SCALE.search(given)
    if scale and scale[1].lower() in question.lower():
        readings.append(SCALE.sub("", given))
    exact, approx, rounded = given.partition("\\approx")
    if approx and plain_number(exact) is None:
        readings.append(rounded.strip())
    if _DECIMAL_COMMA.fullmatch(given) and "." in wanted and plain_number(given) is None:
        readings.append(given.replace(",", "."))
    # With one digit after it, a reference's comma more likely parts a list.
    if re.fullmatch(r"-?\d+,\d\d", wanted):
        readings.append(given.replace(".", ","))
    return readings


def _same_time(wanted: re.Match[str], given: re.Match[str] | None) -> bool:
    """Compare two clock times. The library would read 4:20 as a ratio, which equals 2:10."""
    if not given or given[1] != wanted[1]:
        return False
    return not (wanted[2] and given[2]) or wanted[2].lower() == given[2].lower()


def _same_proportions(wanted: str, given: str) -> bool:
    """Compare two long ratios. The library would read 1:2:3 as two divisions, which equals 1:3:2."""
    if not _LONG_RATIO.fullmatch(given):
        return False
    first, second = ([int(term) for term in ratio.split(":")] for ratio in (wanted, given))
    return [term * second[0] for term in first] == [term * first[0] for term in second]


def _equal_shares(wanted: str, given: str) -> bool:
    """Compare two values that may be percentages. 25% is 25, for "What percentage...?", and also 0.25."""
    values = [latex.replace("\\%", "").strip() for latex in (wanted, given)]
    if _equal_values(*values):
        return True
    if wanted.endswith("\\%") == given.endswith("\\%"):
        return False
    share = 0 if wanted.endswith("\\%") else 1
    number = plain_number(values[share])
    values[share] = f"\\frac{{{values[share]}}}{{100}}" if number is None else f"{number / 100:f}"
    return _equal_values(*values)


def _equal_values(wanted: str, given: str) -> bool:
    numbers = plain_number(wanted), plain_number(given)
    if None not in numbers:
        return numbers[0] == numbers[1]
    # Working out a huge power, or simplifying a run of letters against a number, can take minutes.
    if _HUGE_POWER.search(given) and not _HUGE_POWER.search(wanted):
        return False
    if numbers[0] is not None and "=" not in given and any(getattr(each, "free_symbols", ()) for each in parse(given)):
        return False
    # The library rounds to a fixed place, where all small numbers are zero.
    zeros = _leading_zeros(wanted)
    return bool(
        math_verify.verify(
            parse(wanted),
            parse(given),
            float_rounding=_DECIMAL_PLACES + zeros,
            numeric_precision=_PRECISION + 2 * zeros,
            allow_set_relation_comp=True,
            timeout_seconds=None,
        )
    )


@functools.lru_cache(maxsize=4096)
def _leading_zeros(latex: str) -> int:
    """How many zeros the smallest number in a formula has after its point, beyond the first two."""
    zeros = 0
    pending = parse(latex)[:1]
    while pending:
        part = pending.pop()
        pending += list(part) if getattr(part, "is_Matrix", False) else getattr(part, "args", ())
        if getattr(part, "is_number", False):
            zeros = max(zeros, _zeros_of(part) - 2)
    return zeros


def _zeros_of(number: Any) -> int:
    try:
        size = abs(number.evalf())
    except (TypeError, ValueError, ArithmeticError):
        # It has no value, as the sine of 1/0 has none.
        return 0
    return int(-math.log10(float(size) or 1e-320)) if size.is_Float and 0 < size < 1 else 0


@functools.lru_cache(maxsize=4096)
def parse(latex: str) -> list[Any]:
    """The library's readings of a formula: as an expression if it can, and as text."""
    number = plain_number(latex)
    if number is not None:
        latex = f"{number:f}"
    latex = _REPEATING.sub(_repeating_as_fraction, latex)
    latex = latex.replace("degrees", "")
    # It would read "5 7" as their sum.
    latex = re.sub(r"^([\d.]+) +(?=\d)", r"\1, ", latex).replace("{!}", "!")
    return math_verify.parse(f"\\boxed{{{latex}}}", _READER, parsing_timeout=None)


def _repeating_as_fraction(match: re.Match[str]) -> str:
    whole, fixed, repeated = match.groups()
    numerator = int(whole + fixed + repeated) - int(whole + fixed or 0)
    return f"\\frac{{{numerator}}}{{{'9' * len(repeated)}{'0' * len(fixed)}}}"
