"""Choose the built-in verifier that suits a task's reference answer."""

import re
from collections.abc import Sequence
from typing import Any

from verigrad.problems import gym
from verigrad.problems.verifiers import choice
from verigrad.problems.verifiers.cells import with_columns
from verigrad.problems.verifiers.code.task_tests import tests_of
from verigrad.problems.verifiers.json_value import read_reference
from verigrad.problems.verifiers.stated import question_of, stated_reference
from verigrad.types import Task
from verigrad.util.sandbox import require_sandbox

_LATEX = re.compile(
    r"\\(?:[dt]?frac|sqrt|pi|infty|text\w*|math[a-z]+|mbox|left|begin|cdot|times|circ|pm|cup|binom|overline"
    r"|sin|cos|tan|cot|sec|csc|log|ln|[lg]eq?|in|alpha|beta|theta|lambda)(?![a-z])|\\[%${!]|\^\{|\{,\}"
)
_FORMULA_IN_PROSE = re.compile(r"\$[^$\s](?:[^$\n]{0,200}[^$\s])?\$(?!\d)|\\[(\[]")
_UNSIGNED = r"(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?|\.\d+"
_NUMBER = re.compile(rf"[-+\u2212]?[$€£]?(?:{_UNSIGNED})(?:[eE][-+]?\d+)?(?: ?%|°)?|-?(?:\d+ )?[1-9]\d*/[1-9]\d*")
_NUMBER_AND_UNIT = re.compile(rf"-?(?:{_UNSIGNED}) \(?[a-z][a-z /^23]*\)?")
_PADDED = re.compile(r"0\d+")
_VERSION = re.compile(r"v?\d+(?:\.\d+){2,}")
_DATE_OR_TIME = re.compile(r"\d([-/.])\d{1,4}\1\d|\d:\d\d")
_FUNCTION = re.compile(r"sqrt|pi|sin|cos|tan|log|ln")
_SYMBOLS = re.compile(r"(?:[-+*/^_=<>(){}\[\],.:!|\d\s√π]|[A-Za-z](?![A-Za-z]{2}))+")
# Unlike a hyphen or a slash, these are rare in names and codes.
_SURELY_A_FORMULA = re.compile(r"[\w)] ?[\^=+] ?[-\w(]|[√π]|sqrt\(|\d ?pi\b|\bpi ?/|^[(\[]-?\d.*,.*[)\]]$")


class Auto:
    """Names the verifier for each task of one source.

    A task's own reference decides, so a file may mix kinds. The sample settles what one reference cannot: 025 is a
    number among maths problems and a code elsewhere, and [0, 1] is an interval or a JSON list.
    """

    def __init__(self, tasks: Sequence[Task]) -> None:
        references = [_reference(task) for task in tasks]
        self._is_maths = 4 * sum(map(_has_latex, tasks)) > len(tasks)
        self._is_numeric = 2 * sum(bool(_NUMBER.fullmatch(text)) for text in references) > len(tasks)
        self._is_lettered = 2 * sum(bool(re.fullmatch("[A-J]", text)) for text in references) > len(tasks)
        self._code_lengths = {len(text) for text in references if _PADDED.fullmatch(text)}
        self._has_versions = any(_VERSION.fullmatch(text) for text in references)
        if any(tests_of(with_columns(task)) for task in tasks):
            require_sandbox()

    def __call__(self, task: Task) -> str:
        if isinstance(task.get(gym.COLUMN), dict):
            return "reasoning-gym"
        if tests_of(task):
            return "code"
        reference = _reference(task)
        if not reference:
            return "json" if task.get("schema") else "exact"
        if choice.is_multiple_choice(task):
            return "choice"
        # The options may be in the prompt's template.
        if self._is_lettered and re.fullmatch("[A-J]", reference) and not choice.options_of(question_of(task)):
            return "choice"
        is_maths = self._is_maths or _has_latex(task)
        value = _json_container(reference)
        if value is not None:
            could_be_maths = isinstance(value, list) and all(type(item) in (int, float) for item in value)
            return "math" if value and could_be_maths and is_maths else "json"
        if _LATEX.search(reference):
            return "math"
        if _NUMBER.fullmatch(reference):
            return "exact" if not is_maths and self._is_code(reference, task) else "math"
        if _NUMBER_AND_UNIT.fullmatch(reference):
            # In "9 (apples)", the brackets say that the unit is no part of the answer.
            return "math" if is_maths or self._is_numeric or reference.endswith(")") else "exact"
        return "math" if _is_formula(reference, is_maths) else "exact"

    def _is_code(self, number: str, task: Task) -> bool:
        """Whether the spelling matters and not the value, as in the postcode 00501 or the version 3.10."""
        if number.isdigit():
            return bool(_PADDED.fullmatch(number)) or len(number) in self._code_lengths
        asks_for_version = re.search(r"\bversion\b", question_of(task), re.IGNORECASE)
        return bool(re.fullmatch(r"\d+\.\d+", number) and (self._has_versions or asks_for_version))


def _reference(task: Task) -> str:
    answer = task.get("answer")
    text = "" if answer is None else str(answer).strip()
    return text if text.startswith(("{", "[")) else stated_reference(text)


def _has_latex(task: Task) -> bool:
    return bool(_LATEX.search(_reference(task)) or _FORMULA_IN_PROSE.search(question_of(task)))


def _json_container(text: str) -> dict[str, Any] | list[Any] | None:
    """The object or array that the text is, if it is strict JSON."""
    try:
        return read_reference(text) if text.startswith(("{", "[")) else None
    except (ValueError, RecursionError):
        return None


def _is_formula(text: str, is_maths: bool) -> bool:
    text = text.strip("$")
    if _DATE_OR_TIME.search(text) or not _SYMBOLS.fullmatch(_FUNCTION.sub(" ", text)):
        return False
    if is_maths:
        return not text.isalpha() or len(text) == 1
    return bool(_SURELY_A_FORMULA.search(text))
