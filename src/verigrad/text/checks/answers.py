"""Sample as the first rounds would, and see whether this model's answers can teach it anything."""

import itertools
import math
import time
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from statistics import fmean
from typing import NamedTuple, TypeVar

import pyarrow as pa

from verigrad.text.evaluation.diagnosis import LITTLE_SIGNAL, MANY_CUT_OFF, MANY_UNSCORED, MASTERED, lost_to_the_limit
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

Item = TypeVar("Item")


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
    size = max(1, TOKENS_A_CALL // (config.algorithm.group_size * config.sampler.max_new_tokens))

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


def within(seconds: float, items: Iterable[Item]) -> Iterator[Item]:
    """The first item, and as many more as the time allows, so that a check is short on any machine."""
    deadline = time.monotonic() + seconds
    for item in items:
        yield item
        if time.monotonic() > deadline:
            return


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
        yield _signal(runtime.config.algorithm.has_signal(found.groups), rows)

    cut = [row for row in rows if row["stop_reason"] == "length"]
    evidence = f"{len(cut)} of {len(rows)} hit the limit of {runtime.config.sampler.max_new_tokens} tokens."
    if lost_to_the_limit(rows) >= MANY_CUT_OFF:
        advice = "Raise sampler.max_new_tokens, or end answers sooner with sampler.stop or prompt.examples."
        yield Finding("cut_off", "Answers are cut off.", f"{evidence} One ends {cut[0]['completion'][-80:]!r}", advice)
    else:
        yield Finding("cut_off", "Few answers are lost by being cut off.", evidence, alarm=False)


def _given_answers(runtime: TextRuntime, rows: list[Row]) -> Iterator[Finding]:
    cut = sum(row["stop_reason"] == "length" for row in rows)
    evidence = f"{cut} of {len(rows)} are longer than the limit of {runtime.config.sampler.max_new_tokens} tokens."
    if cut >= MANY_CUT_OFF * len(rows):
        yield Finding("cut_off", "The given answers are cut off.", evidence, "Raise sampler.max_new_tokens.")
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


def _signal(groups: list[bool], scored: list[Row]) -> Finding:
    useful, right = sum(groups), fmean(row["correct"] for row in scored)
    evidence = (
        f"{useful} of {len(groups)} groups ({useful / len(groups):.0%}) have something to teach. "
        f"{right:.0%} of answers are right, and {fmean(map(is_well_formed, scored)):.0%} well-formed."
    )
    if useful >= LITTLE_SIGNAL * len(groups):
        advice = "" if right else "No answer was right, so only the graded part of the reward teaches for now."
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
