"""The `math` verifier: the final answer equals the task's, is worked out, and has no alternative beside it.

math-verify decides whether two formulas are equal, but for the cases in which it would pay a wrong answer.
"""

import dataclasses
import functools
import logging
import math
import re
from collections.abc import Mapping
from typing import Any

import math_verify

from verigrad.problems.verifiers import choice, exact
from verigrad.problems.verifiers.final_number import final_answers, formulas_in, opening_words
from verigrad.problems.verifiers.notation import SCALE, as_latex, plain_number, scaled, split_unit
from verigrad.problems.verifiers.stated import accepted_answers, final_box, question_of, reply_of, stated_reference
from verigrad.problems.verifiers.verdict import malformed, right, wrong
from verigrad.types import Verdict

# A longer formula is no final answer, and would only keep the parser busy.
_LONGEST = 1000

_NUMBER = re.compile(r"\d|\\pi|\\infty")
_OPERATOR = re.compile(r"[\d)}]\s*(?:[-+*]|\\div|\\cdot|\\times)\s*[\d(\\]|[\d)] ?\(")
_DIVISION = re.compile(r"\d\s*[/:]\s*\d|frac")
_OPTION = re.compile(r"\(([A-Z])\)")
_TEXT = re.compile(r"[^\W\d_]{3,}(?:[ ,'-]+[^\W\d_]+)*\.?|\d+([-/.])\d+\1\d+|(?i:no)|\([A-Z]\)")
_TYPESET_TEXT = re.compile(r"(?:\$|\\\()(\\text\{[^{}]*\})(?:\$|\\\))")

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


def verify(task: Mapping[str, Any], completion: str) -> Verdict:
    accepted = accepted_answers(task)
    verdicts = [_verify_one(question_of(task), answer, completion) for answer in accepted]
    for verdict in verdicts:
        if verdict.correct:
            # One spelling for all the accepted answers, so that samples can vote.
            return right(verdict.feedback, accepted[0])
    return verdicts[0]


def _verify_one(question: str, answer: str, completion: str) -> Verdict:
    answer = final_box(answer) or stated_reference(answer)
    latex = as_latex(answer)
    parts = formulas_in(answer, is_reference=True)
    # As a formula, a word is a product of letters, so that "seat" would equal "east". A date is a difference.
    if not parts or _TEXT.fullmatch(latex):
        return _verify_text(latex or answer, question, completion)

    reference = ", ".join(parts)
    answers = final_answers(completion)
    given = ", ".join(answers)
    wanted = None if "=" in reference else plain_number(_bare(reference))
    if not answers or len(given) > _LONGEST + len(reference) or (wanted is not None and not _NUMBER.search(given)):
        return malformed("No final answer was found. Put it in \\boxed{}.")
    if wanted is not None:
        is_whole = wanted == wanted.to_integral_value()
        if not any(_is_worked_out(each, is_whole, question) for each in answers):
            return wrong(f"{given} is not worked out. Give the number.", given)
    if _is_right(reference, answers, question) and not _words_conflict(answer, completion):
        return right(f"{given} is right.", answer)
    return wrong(f"{given} is not right.", _spelling(given))


def _verify_text(answer: str, question: str, completion: str) -> Verdict:
    if not final_box(completion):
        completion = _TYPESET_TEXT.sub(r"\\boxed{\1}", completion)
    if not _OPTION.fullmatch(answer):
        return exact.verify({"answer": answer}, completion)
    task = {"question": question, "answer": answer}
    return choice.verify(task if choice.is_multiple_choice(task) else {"answer": answer}, completion)


def _is_right(reference: str, answers: list[str], question: str) -> bool:
    """Whether each answer equals the reference, or together they are the list that it asks for."""
    if all(equal(reference, answer, question) for answer in answers):
        return True
    if len(answers) == 1 or any(equal(reference, answer, question) for answer in answers):
        return False
    return equal(reference, ", ".join(answers), question)


def _words_conflict(answer: str, completion: str) -> bool:
    """Whether a box and the reference say different things of one value, as "June 5" and "July 5" do."""
    wanted = opening_words(answer)
    given = opening_words(final_box(reply_of(completion)) or "") if wanted else set()
    return bool(wanted - given and given - wanted)


def _bare(latex: str) -> str:
    """The value alone, without "x =", a unit or a percent sign."""
    return split_unit(scaled(result_of(latex)), is_reference=True)[0].removesuffix("\\%")


def _is_worked_out(latex: str, is_whole: bool, question: str) -> bool:
    """Whether it is a number and no sum. math-verify would do the sum, and so pay a model that copies its question."""
    value = _bare(latex.rpartition("\\approx")[2])
    if plain_number(value) is not None:
        # The 0 of "5x = 0" is no result where that is the equation to solve.
        is_equation = re.search(r"[a-z].*[-+^].*=|\d[a-z] ?=", latex)
        return not (is_equation and _squeezed(latex) in _squeezed(as_latex(question)))
    is_copied = re.search(r"[\^!|]|sqrt|binom", value) and _squeezed(value) in _squeezed(as_latex(question))
    return not (_OPERATOR.search(value) or (is_whole and _DIVISION.search(value)) or is_copied)


def _squeezed(latex: str) -> str:
    return re.sub(r"[\s{}]", "", latex)


def _spelling(latex: str) -> str:
    """One text for 18, 18.0 and $18, so that samples can vote."""
    number = plain_number(_bare(latex))
    if number is not None:
        return f"{float(number):.12g}"
    if re.search(r"\^\{ ?-?\d{4}", latex):
        return latex
    value: Any = next(iter(parse(latex)), latex)
    return f"{float(value):.12g}" if getattr(value, "is_Number", False) and value.is_finite else latex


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
