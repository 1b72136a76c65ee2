"""Run an answer against an exercise's tests, in sandboxes."""

import math
from dataclasses import dataclass, field, replace
from pathlib import Path

from verigrad.problems.verifiers.code import remote_calls
from verigrad.problems.verifiers.code.exercise import Exercise
from verigrad.problems.verifiers.code.remote_calls import decode, encode
from verigrad.problems.verifiers.code.suite import Suite
from verigrad.problems.verifiers.code.task_tests import Pair
from verigrad.util.sandbox import Limits, Sandbox, StoppedError, run_script

_PROGRAM = Path(remote_calls.__file__)
_MOST_CHARACTERS = 300
_TOLERANCE = 1e-6
FAILURES_TOLD = 2


@dataclass
class Results:
    passed: set[int] = field(default_factory=set)
    # By each failed test's number, all that happened, which gives the test away.
    failed: dict[int, str] = field(default_factory=dict)
    # What ended the tests early, in words that give none of them away.
    error: str = ""


def run_function(suite: Suite, preamble: str, code: str, limits: Limits) -> Results:
    """The answer and the tests each have a sandbox, and this passes their messages on without reading the answer's."""
    results = Results()
    # The tests decode all that the answer encodes, and do their own work besides.
    tests_limits = replace(limits, seconds=2 * limits.seconds)
    with Sandbox(_PROGRAM, limits) as answer, Sandbox(_PROGRAM, tests_limits) as tests:
        answer.send(encode({"preamble": preamble, "code": code}))
        try:
            if (loaded := answer.receive()) != encode(None):
                results.error = f"The program raised {_text_in(loaded)}"
                return results
            tests.send(encode({"preamble": suite.preamble, "tests": suite.program, "names": suite.names}))
            _relay(suite, answer, tests, results)
        except StoppedError as error:
            results.error = f"The program {error}."
    results.passed -= results.failed.keys()
    return results


def _relay(suite: Suite, answer: Sandbox, tests: Sandbox, results: Results) -> None:
    while True:
        line = tests.receive()
        if line.startswith(remote_calls.FOR_ANSWER):
            answer.send(line[1:])
            tests.send(answer.receive())
            continue
        report = decode(line[1:])
        if "unfit" in report:
            raise ValueError(f"the task's tests cannot be run: {report['unfit']}")
        if "case" in report and "failed" in report:
            told = f"{_short(suite.cases[report['case']])}\n{report['story']}"
            results.failed.setdefault(report["case"], told)
        elif "case" in report:
            results.passed.add(report["case"])
        elif not report["finished"]:
            results.error = f"The tests ended with {report['failed'] if report['has_called'] else report['story']}."
            return
        elif results.failed or (report["has_called"] and results.passed):
            return
        else:
            raise ValueError("the task's tests pass without checking a call of the answer")


def _text_in(line: bytes) -> str:
    """The error that the answer's side has sent. The answer may have written anything there."""
    try:
        return _short(decode(line) if line.startswith(b"str ") else "an error.")
    except ValueError:
        return "an error."


def run_pairs(exercise: Exercise, code: str, limits: Limits, *, runs_all: bool) -> Results:
    """Run a script once for each input, from the shortest. The expected output never leaves this process."""
    results = Results()
    for number in sorted(exercise.order, key=exercise.secret.__contains__):
        if not runs_all and len(results.failed) >= (1 if number in exercise.secret else FAILURES_TOLD):
            break
        pair = exercise.pairs[number]
        given = pair.given if pair.given.endswith("\n") else pair.given + "\n"
        ran = run_script(code, limits, given)
        if ran.stopped:
            # Each of the others could take as long.
            results.error = f"The program {ran.stopped}."
            break
        if ran.status == 0 and is_same_output(ran.output, pair.expected):
            results.passed.add(number)
        else:
            error = ran.errors.strip().rpartition("\n")[2] or f"It exited with status {ran.status}."
            results.failed[number] = _story(pair, ran.output, error if ran.status else "")
    return results


def is_same_output(output: str, expected: str) -> bool:
    """Whether the lines have the same words. Where a decimal is expected, a number that is very near it passes."""
    given, wanted = ([line.split() for line in text.strip().splitlines()] for text in (output, expected))
    if list(map(len, given)) != list(map(len, wanted)):
        return False
    return all(all(map(_is_same_word, own, other)) for own, other in zip(given, wanted, strict=True))


def _is_same_word(given: str, wanted: str) -> bool:
    if given == wanted or "." not in wanted:
        return given == wanted
    try:
        return math.isclose(float(given), float(wanted), rel_tol=_TOLERANCE, abs_tol=_TOLERANCE)
    except ValueError:
        return False


def _story(pair: Pair, output: str, error: str) -> str:
    outcome = ("Error", error) if error else ("Output", output)
    parts = [("Input", pair.given), outcome, ("Expected", pair.expected)]
    return "\n".join(f"{title}:\n{_short(text.strip())}" for title, text in parts)


def _short(text: str) -> str:
    return text if len(text) <= _MOST_CHARACTERS else text[:_MOST_CHARACTERS] + "..."
