"""Measure whether a model answers better when it is given a hint. If it does not, SDPO has nothing to teach it."""

import json
import math
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import scipy

from verigrad.algorithms.algorithm import Group
from verigrad.algorithms.reprompt import Reprompt, correction, feedback_examples, solved_failures, teacher_prompt
from verigrad.model.renderer import Renderer
from verigrad.model.sampler import Request
from verigrad.store.parquet import read_table
from verigrad.store.run_folder import RunFolder
from verigrad.text.checks.answers import Probe
from verigrad.text.checks.reward_quality import within
from verigrad.text.evaluation.diagnosis import is_too_hard, late_rounds
from verigrad.text.progress import patience_of
from verigrad.text.runtime import TextRuntime
from verigrad.text.stages import judged_groups, play
from verigrad.types import Finding, Row, Task
from verigrad.util.hashing import derive_seed

_SECONDS = 15
_TASKS_A_CALL = 8
_SAMPLES = 4
_SIGNIFICANCE = 0.05
# A run counts tasks and not seconds, so that it finds the same after a resume.
_TASKS_IN_A_RUN = 48
# After so many tasks without one right answer, a hint is given up.
_HOPELESS = 16
# The settings of algorithm.reprompt that are tried for a pipeline which makes no use of its feedback.
_ALONE: dict[str, Any] = {"use_solution": False}
_WITH_EXAMPLES = _ALONE | {"own_examples": 3, "template": "{feedback}{question}", "feedback_template": "{text}\n"}
_AFTER_EXAMPLES = "It was tried after solved examples that were made from other tasks' failures."


class _Case(NamedTuple):
    task: Task
    plain: Sequence[int]
    hinted: Sequence[int]


class _Trial(NamedTuple):
    """Each task's share of right answers, without the hint and with it."""

    without: list[float]
    helped: list[float]

    def __str__(self) -> str:
        helped, without = fmean(self.helped), fmean(self.without)
        return f"On {len(self.helped)} tasks, {helped:.0%} of answers are right with it and {without:.0%} without."

    @property
    def gain(self) -> float:
        return fmean(self.helped) - fmean(self.without)

    def is_clear(self, significance: float) -> bool:
        gains = [after - before for before, after in zip(self.without, self.helped, strict=True)]
        # Equal gains have no spread for the t-test, so there the sign test serves.
        has_spread = len(set(gains)) > 1
        p_value = scipy.stats.ttest_1samp(gains, 0, alternative="greater").pvalue if has_spread else 0.5 ** len(gains)
        return self.gain > 0 and bool(p_value < significance)


def check_teacher(runtime: TextRuntime, found: Probe) -> Iterator[Finding]:
    """See whether an algorithm's teacher answers better than its student."""
    for hint, advice, tasks in runtime.config.algorithm.hinted_tasks(found.groups, runtime.renderer):
        cases = [_Case(task, runtime.renderer.prompt_ids(task), prompt) for task, prompt in tasks if prompt]
        if not cases:
            advice = "Raise algorithm.reprompt.max_tokens, or shorten the prompt."
            yield Finding("reprompt", f"No reprompt with {hint} fits.", "Such answers would have no teacher.", advice)
            continue
        trial = _try(runtime, cases, _SECONDS)
        if trial.is_clear(_SIGNIFICANCE):
            yield Finding(
                "reprompt", f"A reprompt with {hint} makes this model more accurate.", str(trial), alarm=False
            )
        else:
            does_not = "does not clearly" if trial.gain > 0 else "does not"
            yield Finding(
                "reprompt", f"A reprompt with {hint} {does_not} make this model more accurate.", str(trial), advice
            )


def check_feedback(runtime: TextRuntime, found: Probe) -> Iterator[Finding]:
    """Where most groups have no right answer, see whether feedback that the algorithm ignores could teach instead."""
    algorithm = runtime.config.algorithm
    unsolved = fmean(not any(episode.judged.correct for episode in group) for group in found.groups)
    if unsolved > 1 / 2 and not algorithm.given and not algorithm.reads_feedback:
        yield from _try_feedback(runtime, found.groups, _SECONDS)


def check_feedback_after_training(
    runtime: TextRuntime, folder: RunFolder, metrics: Sequence[Row], stop_reason: str
) -> Iterator[Finding]:
    """The same for a run whose tasks were too hard, on its last policy and its last rounds' failures."""
    sampled = [row for row in metrics if row["entropy"] is not None]
    late = late_rounds(sampled, stop_reason, patience_of(runtime.pipeline))
    if not is_too_hard(late, stop_reason):
        return
    groups: list[Group] = []
    for row in reversed(late):
        if len(groups) < _TASKS_IN_A_RUN:
            names = ("tasks", "rollouts", "verdicts")
            groups += judged_groups(*(read_table(folder.round_table(name, row["round"]), name) for name in names))
    yield from _try_feedback(runtime, groups[:_TASKS_IN_A_RUN], math.inf)


def _try_feedback(runtime: TextRuntime, groups: Sequence[Group], seconds: float) -> Iterator[Finding]:
    """Says nothing if no failure has feedback."""
    reprompts = [_ALONE] if runtime.config.has_turns else [_ALONE, _WITH_EXAMPLES]
    evidence = []
    for reprompt in reprompts:
        cases = _feedback_cases(runtime.renderer, groups, Reprompt(**reprompt))
        if not cases:
            continue
        trial = _try(runtime, cases, seconds)
        evidence.append(str(trial) if reprompt is _ALONE else f"{_AFTER_EXAMPLES} {trial}")
        if trial.is_clear(_SIGNIFICANCE / len(reprompts)):
            # In forward KL over the whole vocabulary, the student also learns tokens that it finds unlikely.
            settings = json.dumps({"name": "sdpo", "alpha": 0, "top_k": None, "reprompt": reprompt})
            advice = (
                f"SDPO can learn from this feedback. Try `algorithm: {settings}`. A small model also needs "
                "the `lora` and `training` of the shipped pipeline `feedback`: all layers, and a rate of 1.5e-3."
            )
            yield Finding("feedback", "The feedback makes this model more accurate.", evidence[-1], advice, alarm=False)
            return
    if evidence:
        headline = "The feedback does not clearly make this model more accurate."
        yield Finding("feedback", headline, " ".join(evidence), alarm=False)


def _feedback_cases(renderer: Renderer, groups: Sequence[Group], settings: Reprompt) -> list[_Case]:
    """Both prompts of a case have the same solved examples, so that what those teach is not put down to feedback."""
    own, cases = solved_failures(groups, renderer, settings), []
    for group in groups:
        task, hints = group[0].task, correction(group, settings)
        if not (task and hints):
            continue
        shown = [(each.asked, each.answer) for each in feedback_examples(renderer, task, own, settings)]
        hinted = teacher_prompt(renderer, task, hints, settings, own)
        if hinted and (shown or not settings.own_examples):
            plain = renderer.encode(task, renderer.prompt.asked(task), [*renderer.solved_examples(task), *shown])
            cases.append(_Case(task, plain, hinted))
    return cases


def _try(runtime: TextRuntime, cases: Sequence[_Case], seconds: float) -> _Trial:
    """Both sides are sampled anew, since earlier answers chose the tasks."""
    # A task that was drawn twice would get the same answers twice.
    cases = list({case.task["id"]: case for case in cases}.values())
    trial = _Trial([], [])
    for start in within(seconds, range(0, len(cases), _TASKS_A_CALL)):
        tasks, plain, hinted = zip(*cases[start : start + _TASKS_A_CALL], strict=True)
        trial.without.extend(_accuracies(runtime, tasks, plain))
        trial.helped.extend(_accuracies(runtime, tasks, hinted))
        if len(trial.helped) >= _HOPELESS and not any(trial.helped):
            break
    return trial


def _accuracies(runtime: TextRuntime, tasks: Sequence[Task], prompts: Sequence[Sequence[int]]) -> list[float]:
    def decoding(task: Row, prompt: tuple[int, ...]) -> Request:
        return Request(prompt, _SAMPLES, derive_seed("reprompt", task["id"]), runtime.config.sampler.temperature)

    asked = runtime.prompting({task["id"]: tuple(prompt) for task, prompt in zip(tasks, prompts, strict=True)})
    return [fmean(episode.judged.correct for episode in group) for group in play(asked, 0, tasks, decoding)]
