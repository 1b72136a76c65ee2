"""Time one verdict for every family and level. The last line is JSON, in microseconds.

Every verdict is on a newly drawn question, and includes reading that question.
"""

import argparse
import json
import statistics
import time
from random import Random

from verigrad.problems import FAMILIES
from verigrad.problems.family import LEVELS, Family, Problem
from verigrad.problems.verifiers.verdict import judge
from verigrad.problems.words import present
from verigrad.types import Verdict

KINDS = ("right", "wrong", "malformed")
_RAMBLE = "Let me think about this step by step, since there is a great deal to consider here. " * 5


def _spoil(family: str, problem: Problem) -> str:
    """A well-formed wrong answer. In the logic families it takes the slowest path, to a counter-example."""
    words = problem.answer.rstrip(".?").split()
    if family == "syllogism":
        negative = words[0] == "No" or "not" in words
        return f"{'All' if negative else 'No'} {words[1]} are {words[-1]}."
    if family == "propositional":
        return f"{words[0]} {'is' if 'not' in words else 'is not'} {words[-1]}."
    if family == "agreement":
        verb = problem.question.rstrip(").").split()[-1]
        return " ".join([*words[:-1], present(verb, plural_subject=words[-1] != verb)]) + "."
    return " ".join([*words, "it?"])


def _completion(family: str, problem: Problem, kind: str) -> str:
    if kind == "malformed":
        return _RAMBLE
    return problem.answer if kind == "right" else _spoil(family, problem)


def _kind_of(verdict: Verdict) -> str:
    if verdict.status != "ok":
        return verdict.status
    return "right" if verdict.correct else "wrong"


def measure(family: Family, level: int, count: int, seed: int) -> dict[str, float]:
    """The median for each kind of answer, and for an equal mix of them."""
    rng = Random(seed)
    times: dict[str, list[float]] = {kind: [] for kind in KINDS}
    for kind in KINDS * count:
        problem = family.generate(rng, level)
        task, completion = {"question": problem.question}, _completion(family.name, problem, kind)
        start = time.perf_counter_ns()
        verdict = judge(family.verify, task, completion)
        times[kind].append((time.perf_counter_ns() - start) / 1000)
        if _kind_of(verdict) != kind:
            raise RuntimeError(f"'{completion}' was meant to be {kind} for '{problem.question}': {verdict}")
    times["mix"] = [value for kind in KINDS for value in times[kind]]
    return {kind: round(statistics.median(values), 1) for kind, values in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=1000, help="verdicts of each kind for each family and level")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if arguments.count < 1:
        parser.error("--count must be at least 1")

    print(f"{'family':<14}{'level':>6}" + "".join(f"{kind:>11}" for kind in (*KINDS, "mix")))
    results: dict[str, dict[int, dict[str, float]]] = {name: {} for name in FAMILIES}
    for name, family in FAMILIES.items():
        for level in LEVELS:
            medians = results[name][level] = measure(family, level, arguments.count, arguments.seed)
            print(f"{name:<14}{level:>6}" + "".join(f"{value:>11.1f}" for value in medians.values()))
    slowest = max(value for levels in results.values() for medians in levels.values() for value in medians.values())
    print(json.dumps({"median_microseconds": results, "slowest_median_microseconds": slowest}))


if __name__ == "__main__":
    main()
