"""Which checks are made, and in which order: by every run before it trains, and by `verigrad check`."""

import logging
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace

from verigrad.envs.rewards.judge import Judge
from verigrad.loop.runtime import Stages
from verigrad.text.checks.answers import check_answers, check_retention, check_teacher, probe
from verigrad.text.checks.reward_quality import check_verifiers
from verigrad.text.checks.task_quality import check_tasks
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
    from verigrad.text.checks.cost import check_cost

    with closing(TextRuntime(config, stages, draw_split(config, "examples").to_pylist())) as runtime:
        yield from check_verifiers(config, runtime.judge, thorough=True)
        yield from check_retention(runtime)
        # The cost is scaled up from the first phase that samples. That check trains, so it comes last.
        first = runtime.phase.name
        usual = next((name for name, phase in config.by_phase.items() if not phase.algorithm.given), first)
        others = [name for name, phase in config.by_phase.items() if name != usual and _has_own_checks(phase)]
        for name in [*others, usual]:
            runtime.enter(PhaseStart(name, 0))
            found = probe(runtime)
            is_premature = name != first and not runtime.config.algorithm.given
            for finding in (*check_answers(runtime, found), *check_teacher(runtime, found)):
                if finding.alarm and is_premature:
                    advice = f"That is on the untrained model, which the earlier phases may change. {finding.advice}"
                    finding = replace(finding, advice=advice, alarm=False)
                yield replace(finding, headline=f"{name}: {finding.headline}") if name else finding
        yield from check_cost(runtime, found)


def _has_own_checks(phase: TextPipeline) -> bool:
    # The rollouts of earlier phases do not exist yet.
    return phase.algorithm.has_teacher or (bool(phase.algorithm.given) and not phase.needs_own_rollouts)
