"""A task as the `code` verifier takes it: its tests, and which of them the model may be shown."""

import ast
import functools
import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from verigrad.problems.verifiers.code.suite import Suite, build_suite, parsed
from verigrad.problems.verifiers.code.task_tests import TEST_COLUMNS, Pair, TaskTests, tests_of

REFERENCE_COLUMNS = ("canonical_solution", "code", "solution")
# Feedback cannot show a longer test in full.
_LONGEST_TOLD = 2000


class Exercise(NamedTuple):
    # Tests of a function, or else inputs and outputs of a script.
    suite: Suite | None
    pairs: tuple[Pair, ...]
    # The code that an answer may complete.
    prompt: str
    # The tests' numbers, from the shortest test.
    order: tuple[int, ...]
    # Those that the question shows, and those that no feedback ever will.
    shown: frozenset[int]
    secret: frozenset[int]


def exercise_of(task: Mapping[str, Any]) -> Exercise:
    """Raises a `ValueError` if the task has no tests that can be run."""
    tests = tests_of(task)
    if tests is None:
        # verl's files have the tests where other tasks have their answer.
        tests = tests_of({"input_output": task.get("answer")})
    if tests is None:
        raise ValueError(f"the task has no tests. They are looked for in: {', '.join(sorted(TEST_COLUMNS))}")
    question = str(task.get("question") or "")
    texts = (task.get(column) for column in ("prompt", "starter_code", "question"))
    prompt = next(filter(None, (code_prompt(text, tests.entry_point) for text in texts)), "")
    references = (task.get(column) for column in ("answer", *REFERENCE_COLUMNS))
    reference = next((text for text in references if text and isinstance(text, str)), "")
    return _exercise(json.dumps(tests), question, prompt, reference)


@functools.lru_cache(maxsize=64)
def _exercise(dumped: str, question: str, prompt: str, reference: str) -> Exercise:
    sources, setup, pairs, entry_point = json.loads(dumped)
    tests = TaskTests(tuple(sources), setup, tuple(Pair(*pair) for pair in pairs), entry_point)
    suite = build_suite(tests, prompt, reference) if tests.sources or tests.entry_point else None
    if suite:
        lengths = [len(case) for case in suite.cases]
        calls = [call_in(case, suite.names[0]) for case in suite.cases]
        asked = _squeezed(question)
        is_shown = [call is not None and _squeezed(ast.unparse(call)) in asked for call in calls]
    else:
        lengths = [len(pair.given) + len(pair.expected) for pair in tests.pairs]
        asked = _by_line(question)
        is_shown = [_by_line(pair.given) in asked and _by_line(pair.expected) in asked for pair in tests.pairs]

    order = sorted(range(len(lengths)), key=lengths.__getitem__)
    hidden = [number for number in order if not is_shown[number]]
    # The same for every answer, or enough attempts would bring them all out.
    secret = {*hidden[-max(1, len(hidden) // 2) :], *(number for number in hidden if lengths[number] > _LONGEST_TOLD)}
    return Exercise(suite, tests.pairs, prompt, tuple(order), frozenset(order) - set(hidden), frozenset(secret))


def code_prompt(text: Any, entry_point: str) -> str:
    """The text, if it is Python that ends in the start of that function."""
    if not (entry_point and isinstance(text, str) and f"def {entry_point}" in text):
        return ""
    for prompt in (text, f"{text.rstrip()}\n    pass\n"):
        tree = parsed(prompt)
        if tree and tree.body and getattr(tree.body[-1], "name", None) == entry_point:
            return prompt
    return ""


def call_in(case: str, name: str) -> ast.Call | None:
    """The call of that function in a test that is one assert with one such call."""
    tree = parsed(case)
    if not (tree and len(tree.body) == 1 and isinstance(tree.body[0], ast.Assert)):
        return None
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)]
    own = [call for call in calls if ast.unparse(call.func) in (name, "candidate")]
    return ast.Call(ast.Name(name), own[0].args, own[0].keywords) if len(own) == 1 else None


def _squeezed(text: str) -> str:
    return re.sub(r"\s+", "", text).replace('"', "'")


def _by_line(text: str) -> str:
    return "".join(f"\n{' '.join(line.split())}" for line in text.splitlines() if line.strip()) + "\n"
