"""`verigrad check`."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from verigrad.config.algorithms import Sdpo, Sft
from verigrad.control.settings import ControlPipeline
from verigrad.experiments.continual.line import History
from verigrad.experiments.kinds import require_text
from verigrad.experiments.plans import resolve_plan
from verigrad.experiments.workspace import Workspace
from verigrad.loop.plan import Plan
from verigrad.store.run_folder import RunFolder
from verigrad.text.settings import TextPipeline
from verigrad.types import Finding
from verigrad.util.errors import RunError
from verigrad.util.terminal import printable

logger = logging.getLogger(__name__)


def print_checks(name: str, overrides: list[str], *, continual: bool) -> None:
    """Writes nothing but its findings."""
    workspace = Workspace.enter()
    plan, alarms = resolve_plan(workspace.pipelines, name, overrides), 0
    is_line = continual or (isinstance(plan.config, TextPipeline) and plan.config.schedule.is_set)
    for finding in _of_line(workspace, plan, overrides) if is_line else _findings(plan):
        alarms += finding.alarm
        print(f"{'PROBLEM' if finding.alarm else 'ok':<8}{printable(finding.headline)}")
        for line in filter(None, (finding.evidence, finding.advice)):
            print(f"{'':<8}{printable(line)}", flush=True)
    if alarms:
        raise RunError(f"{alarms} problem{'s' if alarms > 1 else ''} would waste this run.")
    print("\nNothing was found that would waste this run.")


def _of_line(workspace: Workspace, line: Plan, overrides: list[str]) -> Iterator[Finding]:
    """Tries the generation that would begin now, with a snapshot in a temporary folder."""
    from verigrad.experiments.continual.generation import Generation, NothingToDoError
    from verigrad.experiments.continual.readiness import check_generation
    from verigrad.text.checks.task_quality import check_tasks

    config = require_text(workspace.pipelines.resolve(line.name, overrides), f"--continual: {line.name}")
    with TemporaryDirectory() as scratch:
        generation = Generation(History(workspace.line_of(line.name)), config, line, RunFolder(Path(scratch, "next")))
        try:
            generation.begin()
        except NothingToDoError as reason:
            advice = "That is no failure. Check again once there are more rows."
            yield Finding("waiting", "The next run would wait, and train nothing.", str(reason), advice, alarm=False)
            return
        yield from check_generation(generation)
        yield from check_tasks(generation.config)
        yield from _with_the_model(generation.config)


def _findings(plan: Plan) -> Iterator[Finding]:
    from verigrad.control.checks import check_environment
    from verigrad.text.checks.task_quality import check_tasks

    config = plan.config
    assert isinstance(config, TextPipeline | ControlPipeline)
    yield from check_tasks(config) if isinstance(config, TextPipeline) else check_environment(config)
    if isinstance(config, TextPipeline):
        yield from _with_the_model(config)


def _with_the_model(config: TextPipeline) -> Iterator[Finding]:
    from verigrad.envs.rewards.judge import Judge
    from verigrad.loop.splits import draw_split
    from verigrad.text.checks.answers import check_answers, probe
    from verigrad.text.checks.cost import check_cost
    from verigrad.text.checks.retention_floor import check_retention
    from verigrad.text.checks.reward_quality import check_verifiers
    from verigrad.text.checks.teacher import check_reprompt
    from verigrad.text.runtime import Runtime
    from verigrad.types import PhaseStart

    judge = Judge.of(config)
    yield from check_verifiers(config, judge, thorough=True)
    logger.info("Loading %s.", config.model.name)
    runtime = Runtime(config, draw_split(config, "examples").to_pylist())
    runtime.judge = judge
    yield from check_retention(runtime)
    # The cost is scaled up from the first phase that samples. That check trains, so it comes last.
    sampling = (name for name, phase in config.by_phase.items() if not phase.algorithm.is_given_answers)
    first = runtime.phase.name
    usual = next(sampling, first)
    for name in [*(name for name, phase in config.by_phase.items() if name != usual and _has_own_checks(phase)), usual]:
        runtime.enter(PhaseStart(name, 0))
        found = probe(runtime)
        is_premature = name != first and not runtime.config.algorithm.is_given_answers
        for finding in (*check_answers(runtime, found), *check_reprompt(runtime, found)):
            if finding.alarm and is_premature:
                advice = f"That is on the untrained model, which the earlier phases may change. {finding.advice}"
                finding = replace(finding, advice=advice, alarm=False)
            yield replace(finding, headline=f"{name}: {finding.headline}") if name else finding
    yield from check_cost(runtime, found)


def _has_own_checks(phase: TextPipeline) -> bool:
    """The rollouts of earlier phases do not exist yet."""
    rule = phase.algorithm
    if isinstance(rule, Sft):
        return rule.data == "references" or bool(rule.run)
    return isinstance(rule, Sdpo) or rule.is_given_answers
