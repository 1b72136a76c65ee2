"""The `code` verifier: an answer is right if it passes all of its task's tests."""

from collections.abc import Mapping
from typing import Any

from verigrad.problems.verifiers.code.exercise import Exercise, exercise_of
from verigrad.problems.verifiers.code.program import fault, function_in, script_in
from verigrad.problems.verifiers.code.running import FAILURES_TOLD, Results, run_function, run_pairs
from verigrad.problems.verifiers.verdict import malformed, right
from verigrad.types import Verdict
from verigrad.util.errors import InputError
from verigrad.util.sandbox import MIB, Limits, require_sandbox, without_addresses

# Compiling takes place outside the sandbox, and its memory grows with the text.
_LONGEST_ANSWER = 200_000
_RANGES = {"seconds": (1, 3600), "memory_mib": (64, 2**20)}


def prepare(**options: Any) -> dict[str, Any]:
    """Check the options, and that there is a sandbox."""
    if not isinstance(options.get("partial_credit", False), bool):
        raise InputError(f"The code verifier's partial_credit is true or false, not {options['partial_credit']!r}.")
    for name, (least, most) in _RANGES.items():
        value = options.get(name, least)
        if type(value) is not int or not least <= value <= most:
            raise InputError(f"The code verifier's {name} is a whole number from {least} to {most:,}, not {value!r}.")
    require_sandbox()
    return options


def verify(
    task: Mapping[str, Any], completion: str, *, partial_credit: bool = False, seconds: int = 10, memory_mib: int = 1024
) -> Verdict:
    exercise = exercise_of(task)
    if len(completion) > _LONGEST_ANSWER:
        return malformed(f"The answer is longer than {_LONGEST_ANSWER:,} characters.")
    suite = exercise.suite
    preamble, code = function_in(completion, suite.names[0], exercise.prompt) if suite else ("", script_in(completion))
    if not code.strip() or not completion.strip():
        return malformed("The answer holds no Python code.")
    if error := fault(code):
        return malformed(f"The code does not compile: {error}")

    limits = Limits(seconds, memory_mib * MIB)
    if suite:
        results = run_function(suite, preamble, code, limits)
    else:
        results = run_pairs(exercise, code, limits, runs_all=partial_credit)
    if not (results.failed or results.error):
        return right("All tests pass.", code.strip())
    reward = 2 * _share(exercise, results) - 1 if partial_credit else -1.0
    return Verdict(reward, False, "ok", _feedback(exercise, results), code.strip())


def _share(exercise: Exercise, results: Results) -> float:
    """The share of tests that a wrong answer passes. Those in the question could be copied, and earn nothing."""
    counted = (set(exercise.order) - exercise.shown) or set(exercise.order)
    passed = len(results.passed & counted)
    return passed / max(len(counted | results.failed.keys()), passed + 1)


def _feedback(exercise: Exercise, results: Results) -> str:
    told = [results.failed[number] for number in exercise.order if number in results.failed.keys() - exercise.secret]
    parts = [results.error, *(f"This test fails:\n{story}" for story in told[:FAILURES_TOLD])]
    text = without_addresses("\n\n".join(filter(None, parts))) or "The program fails a hidden test."
    # The answer may have put half of a surrogate pair into an error, which no table could store.
    return text.encode(errors="replace").decode()
