"""What the rows of code data sets leave unsaid: the whole reference answer, and the name that their tests call."""

import re
from collections.abc import Mapping
from typing import Any

from verigrad.problems.verifiers.cells import plain_name
from verigrad.problems.verifiers.code.exercise import call_in, code_prompt
from verigrad.problems.verifiers.code.suite import build_suite
from verigrad.problems.verifiers.code.task_tests import TaskTests, tests_of


def row_tests(row: Mapping[str, Any]) -> TaskTests | None:
    return tests_of({plain_name(column): cell for column, cell in row.items()})


def complete_code_parts(parts: dict[str, Any], row: Mapping[str, Any]) -> None:
    """Make a reference that is a function's body whole, and name the function in a question that does not."""
    tests, question, answer = row_tests(row), parts.get("question"), parts.get("answer")
    if not (tests and isinstance(question, str) and question.strip()):
        return
    if code_prompt(question, tests.entry_point):
        if isinstance(answer, str) and answer.lstrip("\r\n").startswith((" ", "\t")):
            parts["answer"] = f"{question.rstrip()}\n{answer}"
    elif hint := _hint(tests, question):
        parts["question"] = f"{question.rstrip()}\n{hint}"


def _hint(tests: TaskTests, question: str) -> str:
    """The first test shows the arguments too, so it is given if others stay hidden."""
    if not (tests.sources or tests.entry_point) or _names(question, tests.entry_point):
        return ""
    try:
        suite = build_suite(tests._replace(sources=tests.sources[:1], pairs=tests.pairs[:1]))
    except ValueError:
        # The verifier says what is wrong with them.
        return ""
    name = suite.names[0]
    if _names(question, name):
        return ""
    if len(tests.sources) > 1 and len(suite.cases) == 1 and call_in(suite.cases[0], name):
        return f"Name the function `{name}`. It must pass this test, among others:\n{suite.cases[0]}"
    return f"Name the {'class' if name == 'Solution' else 'function'} `{name}`."


def _names(question: str, name: str) -> bool:
    """Whether it has the name as code. A function may be called `remove`, which is also just a word."""
    return bool(name and re.search(rf"(?<!\w){re.escape(name)}[(`]", question))
