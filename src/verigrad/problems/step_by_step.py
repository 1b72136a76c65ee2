"""Step-by-step answers to the logic families: sentences that lead from the premises to a conclusion.

Reading ends at the first conclusion that passes or the first step that is invalid, so guessing gains nothing.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from random import Random
from typing import Any

from verigrad.problems import propositional, syllogism
from verigrad.problems.family import Family, Problem, sentences
from verigrad.problems.inference import Step, steps_needed
from verigrad.problems.verifiers.verdict import malformed
from verigrad.types import Verdict

_JUDGES: dict[str, Callable[[str, str], Step]] = {
    "syllogism": syllogism.judge_sentence,
    "propositional": propositional.judge_sentence,
}
LOGIC_FAMILIES = tuple(_JUDGES)


def step_by_step(family: Family, partial_credit: float) -> Family:
    """The same questions, with worked answers. A family that has no steps stays as it is."""
    if family.name not in _JUDGES:
        return family

    def generate(rng: Random, level: int) -> Problem:
        question, answer, steps = family.generate(rng, level)
        return Problem(question, " ".join([*steps, answer]))

    def verify(task: Mapping[str, Any], completion: str) -> Verdict:
        return _verify(_JUDGES[family.name], task["question"], completion, partial_credit)

    return Family(family.name, generate, verify)


def _verify(judge: Callable[[str, str], Step], question: str, completion: str, partial_credit: float) -> Verdict:
    settled: set[frozenset[str]] = set()
    faults: list[str] = []
    last = None
    for number, sentence in enumerate(sentences(completion), start=1):
        last = judge(question, sentence)
        if last.kind == "conclusion":
            return last.verdict
        if last.kind != "partial":
            faults.append(f"Step {number}: {last.verdict.feedback}")
        elif last.about in settled:
            faults.append(f"Step {number}: it is about what an earlier step has settled.")
        else:
            settled.add(last.about)
        if last.kind == "invalid":
            break
    if last is None:
        return malformed("The answer is empty. Give one sentence for each step, and end with the conclusion.")

    needed = steps_needed(question)
    earned = min(len(settled), needed - 1)
    fault = faults[0] if faults else "The answer stops short of a conclusion that needs all the premises."
    if last.kind == "invalid" and len(faults) > 1:
        fault += f" Reading ended at s{faults[-1][1:]}"
    progress = f" {earned} of the {needed} steps needed are done." if needed > 1 else ""
    return replace(last.verdict, reward=partial_credit * earned / needed - 1, feedback=fault + progress)
