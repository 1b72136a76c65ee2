"""See whether an algorithm's teacher answers better than its student. If it does not, it has nothing to teach."""

import math
from collections.abc import Iterator, Sequence
from statistics import fmean

from scipy.stats import ttest_1samp

from verigrad.model.sampling.interface import Request
from verigrad.text.checks.answers import Probe, within
from verigrad.text.runtime import TextRuntime
from verigrad.text.stages import play
from verigrad.types import Finding, Row, Task
from verigrad.util.hashing import derive_seed

_SECONDS = 15
_TASKS_A_CALL = 8
_SAMPLES = 4
_SIGNIFICANCE = 0.05


def check_teacher(runtime: TextRuntime, found: Probe) -> Iterator[Finding]:
    for hint, advice, cases in runtime.config.algorithm.hinted_tasks(found.groups, runtime.renderer):
        fitting = [(task, prompt) for task, prompt in cases if prompt]
        calls = (fitting[start : start + _TASKS_A_CALL] for start in range(0, len(fitting), _TASKS_A_CALL))
        yield _finding(hint, advice, [pair for call in within(_SECONDS, calls) for pair in _accuracies(runtime, call)])


def _accuracies(runtime: TextRuntime, cases: Sequence[tuple[Task, Sequence[int]]]) -> list[tuple[float, float]]:
    """Without the reprompt and with it. Both are sampled anew, since earlier answers chose the tasks."""

    def decoding(task: Row, prompt: tuple[int, ...]) -> Request:
        return Request(prompt, _SAMPLES, derive_seed("reprompt", task["id"]), runtime.config.sampler.temperature)

    tasks = [task for task, _ in cases]
    without, helped = (
        [fmean(episode.judged.correct for episode in group) for group in play(asked, 0, tasks, decoding)]
        for asked in (runtime, runtime.prompting({task["id"]: tuple(prompt) for task, prompt in cases}))
    )
    return list(zip(without, helped, strict=True))


def _finding(kind: str, if_not_helped: str, pairs: Sequence[tuple[float, float]]) -> Finding:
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
    return Finding("reprompt", headline, evidence, if_not_helped)
