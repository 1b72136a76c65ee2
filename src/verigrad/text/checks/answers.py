"""Sample as a run would, and see whether this model's answers can teach it anything, or show a loss."""

import itertools
import math
import time
from collections.abc import Iterator
from dataclasses import asdict
from statistics import fmean
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from verigrad.algorithms.algorithm import Algorithm
from verigrad.envs.sources.mix import retention_sets
from verigrad.text.checks.reward_quality import within
from verigrad.text.evaluation.diagnosis import (
    LITTLE_SIGNAL,
    MANY_CUT_OFF,
    MANY_UNSCORED,
    MASTERED,
    limit_to_raise,
    lost_to_the_limit,
)
from verigrad.text.evaluation.scores import is_well_formed
from verigrad.text.runtime import TextRuntime
from verigrad.text.stages import judged_groups
from verigrad.types import FAILURES, Episode, Finding, Row

_SECONDS = 20
_MOST_GROUPS = 64
# So that long answers do not overrun the time by much.
TOKENS_A_CALL = 2048
# The share of given answers that may be unfit to train on.
_MANY_UNFIT = 0.05
_RETENTION_TASKS = 32


class Probe(NamedTuple):
    # The groups that each call to the sampler gave, with their verdicts.
    calls: list[list[list[Episode]]]
    sampling_seconds: float
    verifying_seconds: float

    @property
    def groups(self) -> list[list[Episode]]:
        return list(itertools.chain(*self.calls))

    @property
    def rows(self) -> list[Row]:
        return [vars(episode) | asdict(episode.judged) for group in self.groups for episode in group]


def probe(runtime: TextRuntime) -> Probe:
    """Run the first three stages on a few tasks at a time, for as long as a check may take."""
    config, stages = runtime.config, runtime.stages
    size = max(1, TOKENS_A_CALL // (config.algorithm.group_size * config.most_own_tokens))

    def few_tasks() -> Iterator[pa.Table]:
        for number in range(1, 1 + math.ceil(_MOST_GROUPS / config.training.prompts_per_round)):
            tasks = stages.generate_tasks(runtime, number, 0)
            yield from (tasks.slice(start, size) for start in range(0, len(tasks), size))

    # The clock starts once the model has loaded.
    _ = runtime.sampler
    calls, sampling, verifying = [], 0.0, 0.0
    for tasks in within(_SECONDS, itertools.islice(few_tasks(), _MOST_GROUPS)):
        started = time.perf_counter()
        rollouts = stages.roll_out(runtime, tasks)
        sampled = time.perf_counter()
        verdicts = stages.verify(runtime, tasks, rollouts)
        sampling += sampled - started
        verifying += time.perf_counter() - sampled
        calls.append(judged_groups(tasks, rollouts, verdicts))
    return Probe(calls, sampling, verifying)


def check_answers(runtime: TextRuntime, found: Probe) -> Iterator[Finding]:
    rows = found.rows
    failed = [row for row in rows if row["status"] in FAILURES]
    if len(failed) > MANY_UNSCORED * len(rows):
        evidence = f"It raised or timed out on {len(failed)} of {len(rows)}. {failed[0]['feedback']}"
        advice = "They count as not right. If right answers are among them, mend it or raise reward.timeout."
        is_slow = sum(row["status"] == "timeout" for row in failed) > MANY_UNSCORED * len(rows)
        headline = "The verifier fails on this model's answers."
        yield Finding("verifier_errors", headline, evidence, advice, alarm=is_slow or len(failed) == len(rows))
    if runtime.config.algorithm.given:
        yield from _given_answers(runtime, rows)
        return
    if len(failed) < len(rows):
        yield _signal(runtime.config.algorithm, found.groups, rows)

    cut = [row for row in rows if row["stop_reason"] == "length"]
    evidence = f"{len(cut)} of {len(rows)} hit {_limit_of(runtime)}."
    if lost_to_the_limit(rows) >= MANY_CUT_OFF:
        advice = f"Raise {limit_to_raise(rows)}, or end answers sooner with sampler.stop or prompt.examples."
        yield Finding("cut_off", "Answers are cut off.", f"{evidence} One ends {cut[0]['completion'][-80:]!r}", advice)
    else:
        yield Finding("cut_off", "Few answers are lost by being cut off.", evidence, alarm=False)


def _limit_of(runtime: TextRuntime) -> str:
    limit = f"the limit of {runtime.config.sampler.max_new_tokens} tokens"
    return f"{limit} a turn, or the episode's" if runtime.config.has_turns else limit


def _given_answers(runtime: TextRuntime, rows: list[Row]) -> Iterator[Finding]:
    cut = sum(row["stop_reason"] == "length" for row in rows)
    evidence = f"{cut} of {len(rows)} are longer than {_limit_of(runtime)}."
    if cut >= MANY_CUT_OFF * len(rows):
        yield Finding("cut_off", "The given answers are cut off.", evidence, f"Raise {limit_to_raise(rows)}.")
    else:
        yield Finding("cut_off", "The given answers fit.", evidence, alarm=False)
    early = [row for row in rows if runtime.renderer.stops_early(row["completion"])]
    if len(early) > _MANY_UNFIT * len(rows):
        evidence = f"It would end {len(early)} of {len(rows)} too soon, such as {early[0]['completion'][:80]!r}."
        advice = "Change sampler.stop. An empty list turns it off."
        yield Finding("stopped", "The model could never finish the given answers, for sampler.stop.", evidence, advice)
    failing = [row for row in rows if not row["correct"] and row["stop_reason"] != "length"]
    if runtime.config.algorithm.given == ("references", None) and len(failing) > _MANY_UNFIT * len(rows):
        evidence = (
            f"It fails {len(failing)} of {len(rows)}. {failing[0]['completion'][:80]!r} gets: {failing[0]['feedback']}"
        )
        advice = "The model would learn to fail. Change prompt.answer or reward.verifiers."
        yield Finding("references", "The verifier fails the answers to be trained on.", evidence, advice)


def _signal(algorithm: Algorithm, groups: list[list[Episode]], scored: list[Row]) -> Finding:
    useful, right = sum(algorithm.has_signal(groups)), fmean(row["correct"] for row in scored)
    evidence = (
        f"{useful} of {len(groups)} groups ({useful / len(groups):.0%}) have something to teach. "
        f"{right:.0%} of answers are right, and {fmean(map(is_well_formed, scored)):.0%} well-formed."
    )
    if useful >= LITTLE_SIGNAL * len(groups):
        teaching = "the feedback" if algorithm.reads_feedback else "the graded part of the reward"
        advice = "" if right else f"No answer was right, so only {teaching} teaches for now."
        return Finding("signal", "There is signal for this model.", evidence, advice, alarm=False)
    if right >= MASTERED:
        return Finding("too_easy", "The tasks are too easy for this model.", evidence, "Use harder tasks or levels.")
    if right > 1 - MASTERED:
        advice = "Raise sampler.temperature or algorithm.group_size."
        return Finding("no_signal", "Each task is either too hard or too easy.", evidence, advice)
    sample = next(row for row in scored if not row["correct"])
    return Finding(
        "too_hard",
        "The tasks are too hard for this model.",
        f"{evidence} One answer, {sample['completion'][:80]!r}, gets: {sample['feedback']}",
        "If such answers are right in another form, change reward.verifiers. Otherwise use easier tasks, "
        "a curriculum, partial credit, more prompt.examples or a larger model.",
    )


def check_retention(runtime: TextRuntime) -> Iterator[Finding]:
    """See whether the model gets enough of each retention set right for a loss to show."""
    if not runtime.pipeline.retention.sources:
        return
    sets = retention_sets(runtime.pipeline)
    asking = runtime.asking(sets.config, sets.examples)
    for name in (entry.label for entry in runtime.pipeline.retention.sources):
        tasks = sets.tasks.filter(pc.field("source") == name)
        answers = runtime.stages.evaluate(asking, 0, tasks.slice(0, _RETENTION_TASKS), "baseline", 0)
        marks = answers["correct"].to_pylist()
        evidence = f"It has {len(tasks):,} tasks. The model gets {sum(marks)} of the first {len(marks)} right."
        if any(marks):
            yield Finding("retention", f"The retention set {name} can show a loss.", evidence, alarm=False)
        else:
            advice = "Its tasks may need retention.prompt, retention.max_new_tokens or verifiers of their own."
            yield Finding("retention", f"The retention set {name} cannot show a loss.", evidence, advice)
