"""The `math` verifier: the final answer equals the task's, is worked out, and has no alternative beside it."""

import re
from collections.abc import Mapping
from typing import Any

from verigrad.problems.verifiers import choice, exact
from verigrad.problems.verifiers.equality import equal, parse, result_of
from verigrad.problems.verifiers.final_number import final_answers, formulas_in, opening_words
from verigrad.problems.verifiers.notation import as_latex, plain_number, scaled, split_unit
from verigrad.problems.verifiers.stated import accepted_answers, final_box, question_of, reply_of, stated_reference
from verigrad.problems.verifiers.verdict import malformed, right, wrong
from verigrad.types import Verdict

# A longer formula is no final answer, and would only keep the parser busy.
_LONGEST = 1000

_OPERATOR = re.compile(r"[\d)}]\s*(?:[-+*]|\\div|\\cdot|\\times)\s*[\d(\\]|[\d)] ?\(")
_DIVISION = re.compile(r"\d\s*[/:]\s*\d|frac")
_OPTION = re.compile(r"\(([A-Z])\)")
_TEXT = re.compile(r"[^\W\d_]{3,}(?:[ ,'-]+[^\W\d_]+)*\.?|\d+([-/.])\d+\1\d+|(?i:no)|\([A-Z]\)")
_TYPESET_TEXT = re.compile(r"(?:\$|\\\()(\\text\{[^{}]*\})(?:\$|\\\))")


def verify(task: Mapping[str, Any], completion: str) -> Verdict:
    verdicts = [_verify_one(task, answer, completion) for answer in accepted_answers(task)]
    for verdict in verdicts:
        if verdict.correct:
            # One spelling for all the accepted answers, so that samples can vote.
            return right(verdict.feedback, accepted_answers(task)[0])
    return verdicts[0]


def _verify_one(task: Mapping[str, Any], answer: str, completion: str) -> Verdict:
    question = question_of(task)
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
    if not answers or len(given) > _LONGEST + len(reference) or (wanted is not None and not _has_number(given)):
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


def _has_number(latex: str) -> bool:
    return bool(re.search(r"\d|\\pi|\\infty", latex))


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
