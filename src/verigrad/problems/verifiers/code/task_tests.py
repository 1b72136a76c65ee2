"""Find a task's tests among its columns, in the shapes that public data sets give them. Nothing here runs any code."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from verigrad.problems.verifiers.cells import RowError, python_literal

# By their plain names, the columns that may hold tests as Python source, and as inputs with their outputs.
_SOURCE_COLUMNS = tuple(
    "test_list challenge_test_list test tests test_code test_cases unit_tests hidden_tests asserts".split()
)
_CASE_COLUMNS = tuple(
    "input_output verification_info test_cases tests examples public_tests public_test_cases private_tests "
    "hidden_tests official_tests generated_tests reward_model".split()
)
_INPUT_KEYS = ("input", "stdin")
_OUTPUT_KEYS = ("output", "expected_output", "expected", "stdout")
_SETUP_COLUMNS = ("test_imports", "test_setup_code")
# `examples` is a common name for other things, so alone it does not make a task one of code.
TEST_COLUMNS = frozenset((*_SOURCE_COLUMNS, *_CASE_COLUMNS)) - {"examples"}
_IS_A_TEST = re.compile(r"^\s*(?:assert\b|def (?:check|test\w*)\(|class \w+\(.*TestCase\))", re.MULTILINE)


class Pair(NamedTuple):
    """An input and the output that it should give: texts for a script, or a function's arguments and its value."""

    given: Any
    expected: Any


class TaskTests(NamedTuple):
    """A task's tests. They are either `sources` or `pairs`."""

    sources: tuple[str, ...] = ()
    setup: str = ""
    pairs: tuple[Pair, ...] = ()
    # The function that is tested, if a column names it.
    entry_point: str = ""


def tests_of(row: Mapping[str, Any]) -> TaskTests | None:
    """The tests in a row whose columns have their plain names, or None if it has none."""
    if TEST_COLUMNS.isdisjoint(row):
        return None
    named = (row.get(column) for column in ("entry_point", "fn_name", "function_name", "func_name"))
    entry_point = next((name for name in named if name and isinstance(name, str)), "")

    sources = [text for column in _SOURCE_COLUMNS for text in _sources_in(row.get(column))]
    if sources:
        setup = "\n".join(text for column in _SETUP_COLUMNS for text in _texts_in(row.get(column)))
        return TaskTests(tuple(dict.fromkeys(sources)), setup, entry_point=entry_point)

    pairs: dict[str, Pair] = {}
    for column in _CASE_COLUMNS:
        found, function = _pairs_in(_structure(row.get(column)), entry_point)
        entry_point = entry_point or function
        pairs |= {repr(pair): pair for pair in found}
    return TaskTests(pairs=tuple(pairs.values()), entry_point=entry_point) if pairs else None


def _structure(cell: Any) -> Any:
    """The list or mapping that a cell holds as text, with its numbers as numbers."""
    if not (isinstance(cell, str) and cell.lstrip().startswith(("[", "{"))):
        return cell
    try:
        return json.loads(cell)
    except (ValueError, RecursionError):
        return python_literal(cell)


def _texts_in(cell: Any) -> list[str]:
    value = _structure(cell)
    return [text for text in (value if isinstance(value, list) else [value]) if isinstance(text, str) and text.strip()]


def _sources_in(cell: Any) -> list[str]:
    texts = _texts_in(cell)
    return texts if any(map(_IS_A_TEST.search, texts)) else []


def _pairs_in(value: Any, function: str) -> tuple[list[Pair], str]:
    """The inputs and outputs in one cell, and the function that it names for them, if any."""
    pairs: list[tuple[Any, Any]] = []
    if isinstance(value, dict):
        if inner := value.get("test_cases") or value.get("ground_truth"):
            if "test_cases" in value and not str(value.get("language") or "python").lower().startswith("py"):
                raise RowError(f"the tests are for {value['language']}, and the code verifier runs only Python.")
            return _pairs_in(_structure(inner), function)
        function = value.get("fn_name") or function
        inputs, outputs = value.get("inputs", value.get("input")), value.get("outputs", value.get("output"))
        if isinstance(inputs, list) and isinstance(outputs, list):
            if len(inputs) != len(outputs):
                raise RowError(f"the tests have {len(inputs)} inputs and {len(outputs)} outputs.")
            pairs = list(zip(inputs, outputs, strict=True))
    elif isinstance(value, list):
        cases = [case for case in value if isinstance(case, dict)]
        for case in cases:
            given, expected = ([case[key] for key in keys if key in case] for keys in (_INPUT_KEYS, _OUTPUT_KEYS))
            if given and expected:
                pairs.append((given[0], expected[0]))
                function = case.get("fn_name") or function
        if 0 < len(pairs) < len(cases):
            raise RowError(f"only {len(pairs)} of the {len(cases)} tests have both an `input` and an `output`.")

    if function:
        return [_as_call(*pair) for pair in pairs], str(function)
    texts = [Pair(_as_lines(given), _as_lines(expected)) for given, expected in pairs]
    # Other kinds of task have an input and an output too, such as two grids.
    return (texts if all(None not in pair for pair in texts) else []), ""


def _as_call(given: Any, expected: Any) -> Pair:
    """Arguments are a list, or else text in JSON with commas or line breaks between them. The value is then too."""
    if not isinstance(given, str):
        return Pair(given if isinstance(given, list) else [given], expected)
    try:
        return Pair(json.loads(f"[{','.join(given.strip().splitlines())}]"), json.loads(expected))
    except (ValueError, TypeError, RecursionError):
        return Pair([given], expected)


def _as_lines(value: Any) -> str | None:
    lines = value if isinstance(value, list) else [value]
    return "\n".join(map(str, lines)) if all(type(line) in (str, int, float) for line in lines) else None
