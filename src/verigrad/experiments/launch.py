"""A run from its name to its record in DVC. The flow takes the same steps as `run_directly`."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from verigrad.experiments.continual.line import Event, History
from verigrad.experiments.dvc_record import record_in_dvc, refuse_key_in_dvc_lock
from verigrad.experiments.kinds import require_text
from verigrad.experiments.plans import make_plan, resume_plan, variant_folder
from verigrad.experiments.workspace import Workspace
from verigrad.loop.inputs import placing
from verigrad.loop.other_run import refuse_other_run
from verigrad.loop.plan import Plan
from verigrad.store.run_folder import RunFolder
from verigrad.text.settings import TextPipeline
from verigrad.util.errors import InputError

if TYPE_CHECKING:
    from verigrad.experiments.continual.generation import Generation
    from verigrad.loop.job import Job, Watcher

logger = logging.getLogger(__name__)


class Launch:
    def __init__(
        self,
        workspace: Workspace,
        name: str,
        overrides: Sequence[str] = (),
        out: Path | None = None,
        *,
        continual: bool = False,
        deployed: bool = False,
    ) -> None:
        """Make the plan and choose the folder. Bad input is refused before anything slow starts or is written."""
        self.workspace = workspace
        self.history = History(workspace.line_of(name)) if continual else None
        self.generation: Generation | None = None
        # Why a continual run has nothing to do, if it has not.
        self.skip: Event | None = None
        self._unpinned = workspace.pipelines.resolve(name, overrides)
        with placing(workspace.pipelines, name, overrides):
            self.plan = make_plan(name, self._unpinned)
        if self.history:
            require_text(self._unpinned, f"--continual: {name}")
            self.folder = RunFolder(self.history.path)
            if out:
                raise InputError("--out: a continual run chooses its own folder, in data/continual.")
            return
        if isinstance(self.plan.config, TextPipeline) and self.plan.inputs["tasks"]:
            from verigrad.envs.sources.mix import task_source

            task_source(self.plan.config)
        self.folder = RunFolder(workspace.folder_for(name, overrides, out))
        if deployed and overrides and not out:
            # Nobody is there to choose a folder for a deployment's run, so each set of settings gets its own.
            self.folder = variant_folder(self.plan, self.folder.path)
        self.folder.refuse_if_busy()
        self.plan = resume_plan(self.plan, self.folder)
        refuse_other_run(self.plan, self.folder)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the folder's lock. For a continual run, `plan` and `folder` become those of its next generation."""
        if self.history is None:
            with self.folder.locked():
                yield
            return
        from verigrad.experiments.continual.generation import next_generation

        config = require_text(self._unpinned, self.plan.name)
        with next_generation(self.history, config, self.plan) as self.generation:
            # Those that were abandoned, or that ended while DVC was busy.
            for earlier in self.history.earlier_runs():
                if (self.workspace.root / ".dvc").is_dir() and not earlier.path.with_suffix(".dvc").exists():
                    record_in_dvc(self.workspace, earlier.path)
            if self.generation:
                self.plan, self.folder = self.generation.plan, self.generation.folder
            else:
                self.skip = self.history.events()[-1]
            yield

    def job(self, watcher: "Watcher | None" = None) -> "Job":
        from verigrad.loop.job import Job

        return Job(self.plan, self.folder, watcher=watcher)

    def report(self) -> None:
        write_reports(self.workspace, self.plan, self.folder)

    def record(self) -> bool:
        try:
            # A generation holds the data that it read.
            if not self.generation:
                self.plan.refuse_changed_inputs(self.folder)
            if self.workspace.is_experiment_folder(self.folder.path):
                refuse_key_in_dvc_lock(self.workspace)
        except InputError as error:
            logger.warning("Not recorded in DVC: %s", error)
            return False
        return record_in_dvc(self.workspace, self.folder.path)


def write_reports(workspace: Workspace, plan: Plan, folder: RunFolder) -> None:
    from verigrad.loop.summary import read_curves
    from verigrad.report.run_reports import write_metrics_and_plots, write_report

    view = plan.kind.view
    metrics = read_curves(folder, plan.kind)
    write_report(folder, view, metrics)
    if workspace.is_experiment_folder(folder.path):
        write_metrics_and_plots(folder, view, metrics, workspace.experiment_reports)


def run_directly(launch: Launch) -> None:
    from verigrad.experiments.continual.promotion import compare_with_incumbent

    with launch.locked(), closing(launch.job()) as job:
        if launch.skip:
            return
        job.run()
        if launch.generation:
            compare_with_incumbent(job, launch.generation)
        launch.report()
        launch.record()
