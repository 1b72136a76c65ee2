"""See whether SDPO's teacher answers better than its student. If it does not, it has nothing to teach."""

import math
from collections.abc import Iterator, Sequence
from statistics import fmean

from scipy.stats import ttest_1samp

from verigrad.algorithms.reprompt import Hints, hints_for, is_success
from verigrad.config.algorithms import Reprompt, Sdpo
from verigrad.model.sampling.interface import Request
from verigrad.problems.verifiers.verdict import Answer
from verigrad.text.checks.answers import Probe
from verigrad.text.checks.budget import within
from verigrad.text.runtime import Runtime
from verigrad.text.teaching import teacher_prompt
from verigrad.types import Finding, Row
from verigrad.util.hashing import derive_seed

_SECONDS = 15
_TASKS_A_CALL = 8
_SAMPLES = 4
_SIGNIFICANCE = 0.05
_ADVICE = {
    "a solution": "Turn on algorithm.reprompt.in_examples, reword its templates, or use GRPO or a larger model.",
    "feedback": "Turn off algorithm.reprompt.use_feedback, or reword its feedback_template.",
}


def check_reprompt(runtime: Runtime, found: Probe) -> Iterator[Finding]:
    if not (isinstance(rule := runtime.config.algorithm, Sdpo) and rule.weight):
        return
    by_kind: dict[str, list[tuple[Row, Hints]]] = {"a solution": [], "feedback": []}
    for group in found.groups:
        hinted = zip(group, hints_for(group, rule.reprompt), strict=True)
        if hints := next((hints for row, hints in hinted if hints and not is_success(row, rule.reprompt)), None):
            by_kind["feedback" if hints.solution is None else "a solution"].append(
                (found.tasks[group[0]["task_id"]], hints)
            )
    for kind, cases in by_kind.items():
        calls = (cases[start : start + _TASKS_A_CALL] for start in range(0, len(cases), _TASKS_A_CALL))
        pairs = [pair for call in within(_SECONDS, calls) for pair in _accuracies(runtime, call, rule.reprompt)]
        if cases:
            yield _finding(kind, pairs)


def _accuracies(runtime: Runtime, cases: Sequence[tuple[Row, Hints]], rule: Reprompt) -> list[tuple[float, float]]:
    """Without the reprompt and with it. Both are sampled anew, since earlier answers chose the tasks."""
    temperature = runtime.config.sampler.temperature
    asked = [
        (task, Request(tuple(prompt), _SAMPLES, derive_seed("reprompt", task["id"]), temperature))
        for task, hints in cases
        if (reprompt := teacher_prompt(runtime, task, hints, rule))
        for prompt in (runtime.prompt_ids(task), reprompt)
    ]
    shares = []
    for (task, _), group in zip(
        asked, runtime.sampler.sample([each for _, each in asked], runtime.limits), strict=True
    ):
        verdicts = runtime.judge(task, [Answer(runtime.text_of(completion), completion.ids) for completion in group])
        shares.append(fmean(verdict.correct for verdict in verdicts))
    return list(zip(shares[::2], shares[1::2], strict=True))


def _finding(kind: str, pairs: Sequence[tuple[float, float]]) -> Finding:
    if not pairs:
        advice = "Raise algorithm.reprompt.max_tokens, or shorten the prompt."
        return Finding("reprompt", f"No reprompt with {kind} fits.", "Such answers would have no teacher.", advice)
    without, helped = map(fmean, zip(*pairs, strict=True))
    evidence = f"On {len(pairs)} tasks, {helped:.0%} of answers are right with it and {without:.0%} without."
    gains = [after - before for before, after in pairs]
    # Equal gains have no spread for the t-test, so there the sign test serves.
    p_value = ttest_1samp(gains, 0, alternative="greater").pvalue if len(set(gains)) > 1 else math.pow(0.5, len(gains))
    if helped > without and p_value < _SIGNIFICANCE:
        return Finding("reprompt", f"A reprompt with {kind} makes this model more accurate.", evidence, alarm=False)
    headline = f"A reprompt with {kind} does not {'clearly ' if helped > without else ''}make this model more accurate."
    return Finding("reprompt", headline, evidence, _ADVICE[kind])
