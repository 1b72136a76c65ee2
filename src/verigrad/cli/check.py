"""`verigrad check`."""

from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from verigrad.experiments.continual.generation import Generation, NothingToDoError
from verigrad.experiments.continual.line import History
from verigrad.experiments.continual.readiness import check_generation
from verigrad.experiments.kinds import require_text
from verigrad.experiments.plans import resolve_plan
from verigrad.experiments.workspace import Workspace
from verigrad.loop.plan import Plan
from verigrad.loop.runtime import Stages
from verigrad.orchestration.workspace_stages import workspace_stages
from verigrad.store.run_folder import RunFolder
from verigrad.types import Finding
from verigrad.util.errors import RunError
from verigrad.util.terminal import printable


def print_checks(name: str, overrides: list[str], *, continual: bool) -> None:
    """Writes nothing but its findings."""
    workspace = Workspace.enter()
    plan, alarms = resolve_plan(workspace.pipelines, name, overrides), 0
    with workspace_stages(plan.kind) as stages:
        is_line = continual or plan.config.schedule.is_set
        for finding in _of_line(workspace, plan, overrides, stages) if is_line else plan.kind.check(stages):
            alarms += finding.alarm
            print(f"{'PROBLEM' if finding.alarm else 'ok':<8}{printable(finding.headline)}")
            for line in filter(None, (finding.evidence, finding.advice)):
                print(f"{'':<8}{printable(line)}", flush=True)
    if alarms:
        raise RunError(f"{alarms} problem{'s' if alarms > 1 else ''} would waste this run.")
    print("\nNothing was found that would waste this run.")


def _of_line(workspace: Workspace, line: Plan, overrides: list[str], stages: Stages) -> Iterator[Finding]:
    """Tries the generation that would begin now, with a snapshot in a temporary folder."""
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
        yield from generation.plan.kind.check(stages)
