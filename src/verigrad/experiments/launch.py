"""A run from its name to its record in DVC. A workspace's flow takes the same steps as `run_directly`."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from verigrad.envs.sources.mix import task_source
from verigrad.experiments.continual.generation import Generation, next_generation
from verigrad.experiments.continual.line import Event, History
from verigrad.experiments.dvc_record import record_in_dvc, refuse_key_in_dvc_lock
from verigrad.experiments.plans import make_plan, require_text, resolve_plan, resume_plan, variant_folder
from verigrad.experiments.workspace import Workspace
from verigrad.loop.plan import Plan
from verigrad.loop.resuming import refuse_other_run
from verigrad.loop.summary import read_curves
from verigrad.loop.tracking import Tracking, check_trackers
from verigrad.store.run_folder import RunFolder
from verigrad.text.settings import TextPipeline
from verigrad.util.errors import InputError

if TYPE_CHECKING:
    from verigrad.loop.job import Job

logger = logging.getLogger(__name__)


class Launch:
    """Its steps are taken while it is `locked`. Each does nothing in a continual run that is skipped."""

    job: "Job"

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
        if self.history:
            config = workspace.pipelines.resolve(name, overrides)
            # Each generation is fitted to its own copy of the files.
            with workspace.pipelines.placing(name, overrides):
                self.plan = make_plan(name, config)
            self._unpinned = require_text(config, f"--continual: {name}")
            self.folder = RunFolder(self.history.path)
            if out:
                raise InputError("--out: a continual run chooses its own folder, in data/continual.")
            check_trackers(self.plan, self.folder)
            return
        self.plan = resolve_plan(workspace.pipelines, name, overrides)
        if isinstance(self.plan.config, TextPipeline) and self.plan.inputs["tasks"]:
            task_source(self.plan.config)
        self.folder = RunFolder(workspace.folder_for(name, overrides, out))
        if deployed and overrides and not out:
            # Nobody is there to choose a folder for a deployment's run, so each set of settings gets its own.
            self.folder = variant_folder(self.plan, self.folder.path)
        check_trackers(self.plan, self.folder)
        self.folder.refuse_if_busy()
        self.plan = resume_plan(self.plan, self.folder)
        refuse_other_run(self.plan, self.folder)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the folder's lock, and make the `job`."""
        with self._next_generation(self.history) if self.history else self.folder.locked():
            from verigrad.loop.job import Job

            with closing(Job(self.plan, self.folder)) as self.job:
                yield

    @contextmanager
    def _next_generation(self, history: History) -> Iterator[None]:
        """Lock the generation that is due. `plan` and `folder` become its own."""
        with next_generation(history, self._unpinned, self.plan) as self.generation:
            # Those that were abandoned, or that ended while DVC was busy.
            for earlier in history.earlier_runs():
                if (self.workspace.root / ".dvc").is_dir() and not earlier.path.with_suffix(".dvc").exists():
                    record_in_dvc(self.workspace, earlier.path)
            if self.generation:
                self.plan, self.folder = self.generation.plan, self.generation.folder
            else:
                self.skip = history.events()[-1]
            yield

    def try_for_promotion(self) -> bool:
        from verigrad.experiments.continual.promotion import compare_with_incumbent

        if not self.history:
            raise InputError(f"{self.plan.name}: is not a continual run, so it has nothing to promote.")
        return self.generation is not None and compare_with_incumbent(self.job, self.generation)

    def write_report(self) -> None:
        if not self.skip:
            _write_report_files(self.workspace, self.plan, self.folder)

    def record_in_dvc(self) -> bool:
        if self.skip:
            return False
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
    """DVC's last stage. It has no job, so it tells the trackers of the completed run itself."""
    with closing(Tracking(plan, folder)) as tracking:
        tracking.catch_up()
        _write_report_files(workspace, plan, folder)


def _write_report_files(workspace: Workspace, plan: Plan, folder: RunFolder) -> None:
    from verigrad.report.run_reports import write_metrics_and_plots, write_report

    view = plan.kind.view
    metrics = read_curves(folder, plan.kind)
    write_report(folder, view, metrics)
    if workspace.is_experiment_folder(folder.path):
        write_metrics_and_plots(folder, view, metrics, workspace.experiment_reports)


def run_directly(launch: Launch) -> None:
    with launch.locked():
        if launch.skip:
            return
        launch.job.run()
        if launch.generation:
            launch.try_for_promotion()
        launch.write_report()
        launch.record_in_dvc()
