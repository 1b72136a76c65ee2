"""Which checks are made, and in which order: by every run before it trains, and by `verigrad check`."""

import logging
import math
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace

from verigrad.envs.rewards.judge import Judge
from verigrad.envs.sources.benchmarks import benchmark_tasks, count_trained_on
from verigrad.envs.sources.coverage import coverage_findings
from verigrad.envs.sources.mix import files_of
from verigrad.envs.sources.unused_columns import left_out_note
from verigrad.loop.runtime import Stages
from verigrad.text.checks.answers import check_answers, check_retention, probe
from verigrad.text.checks.code_cheats import check_code_cheats
from verigrad.text.checks.cost import check_cost
from verigrad.text.checks.lengths import check_lengths
from verigrad.text.checks.reward_quality import check_verifiers
from verigrad.text.checks.teacher import check_feedback, check_teacher
from verigrad.text.checks.tool_use import check_episodes
from verigrad.text.runtime import TextRuntime
from verigrad.text.settings import TextPipeline
from verigrad.text.splits import draw_split
from verigrad.types import Finding, PhaseStart
from verigrad.util.errors import InputError

logger = logging.getLogger(__name__)


def check_before_training(config: TextPipeline, judge: Judge) -> list[Finding]:
    """The checks that need no model. Only a reward whose scores would mean nothing stops the run."""
    findings = []
    for finding in (*check_tasks(config), *check_verifiers(config, judge, thorough=False)):
        account = " ".join(filter(None, (finding.headline, finding.evidence, finding.advice)))
        if finding.kind in ("blind", "broken"):
            raise InputError(account)
        if finding.alarm:
            logger.warning("%s", account)
        elif finding.kind == "deciders":
            logger.info("%s", account)
        findings.append(finding)
    return findings


def check_pipeline(config: TextPipeline, stages: Stages) -> Iterator[Finding]:
    """All the checks, with those that need the model last."""
    yield from check_tasks(config)
    with closing(TextRuntime(config, stages, draw_split(config, "examples").to_pylist())) as runtime:
        yield from check_verifiers(config, runtime.judge, thorough=True)
        yield from check_code_cheats(config, runtime.judge)
        yield from check_lengths(runtime, draw_split(config, "validation"), draw_split(config, "holdout"))
        yield from check_retention(runtime)
        # The cost is scaled up from the first phase that samples. That check trains, so it comes last.
        first = runtime.phase.name
        usual = next((name for name, phase in config.by_phase.items() if not phase.algorithm.given), first)
        others = [name for name, phase in config.by_phase.items() if name != usual and _has_own_checks(phase)]
        for name in [*others, usual]:
            runtime.enter(PhaseStart(name, 0))
            found = probe(runtime)
            is_premature = name != first and not runtime.config.algorithm.given
            checks = (check_answers, check_episodes, check_teacher, check_feedback)
            for finding in (finding for check in checks for finding in check(runtime, found)):
                if finding.alarm and is_premature:
                    advice = f"That is on the untrained model, which the earlier phases may change. {finding.advice}"
                    finding = replace(finding, advice=advice, alarm=False)
                yield replace(finding, headline=f"{name}: {finding.headline}") if name else finding
        yield from check_cost(runtime, found)


def _has_own_checks(phase: TextPipeline) -> bool:
    # The rollouts of earlier phases do not exist yet.
    return phase.algorithm.has_teacher or (bool(phase.algorithm.given) and not phase.needs_own_rollouts)


_FEW_HOLDOUT_TASKS, _TOO_FEW = 50, 30


def check_tasks(config: TextPipeline) -> Iterator[Finding]:
    files = files_of(config)
    # Drawing refuses a file that cannot serve, before anything is said in its favour.
    size = len(draw_split(config, "holdout"))
    for name, file in files.items():
        sizes = ", ".join(f"{count:,} {split}" for split, count in file.sizes().items())
        advice = "Mend those rows, if they are not meant so." if file.notes else ""
        columns = [left_out_note(file.rows)] if file.rows.left_out else []
        evidence = " ".join([f"Its {len(file.rows):,} rows give {sizes}.", *columns, *file.notes])
        yield Finding("tasks", f"{name} is read.", evidence, advice, alarm=False)
    yield from coverage_findings(list(files.values()))

    evidence = f"It has {size:,} tasks, so an accuracy is known to about {math.ceil(98 / size**0.5)} points either way."
    if size < min(_FEW_HOLDOUT_TASKS, config.evaluation.size) and config.tasks.snapshot:
        yield Finding("holdout", "The hold-out is still small, and grows with the files.", evidence, alarm=False)
    elif size < _FEW_HOLDOUT_TASKS:
        more = "Add rows or a `holdout:` file, or raise the source's holdout_share."
        advice = "Raise evaluation.size." if size == config.evaluation.size else more
        verdict = "is too small to show a gain" if size < _TOO_FEW else "can show only a large gain"
        yield Finding("holdout", f"The hold-out {verdict}.", evidence, advice, alarm=size < _TOO_FEW)
    else:
        yield Finding("holdout", "The hold-out can show a gain.", evidence, alarm=False)

    seen = count_trained_on(config, benchmark_tasks(config)["id"].to_pylist()) if config.benchmarks.sets else 0
    if seen:
        evidence = f"{seen:,} of their questions are training rows."
        yield Finding("benchmarks", "The benchmarks leak.", evidence, "Take those rows out of tasks.sources.")
