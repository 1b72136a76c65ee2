"""All that a workspace's flows/ and tasks/ import. Users keep their copies of those, so this is public."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

# Before Prefect, whose usage reporting it turns off.
import verigrad.orchestration  # noqa: F401

# isort: split
import pyarrow as pa
from prefect.artifacts import create_markdown_artifact, create_table_artifact
from prefect.runtime import deployment, flow_run
from prefect.settings import get_current_settings

from verigrad.config.credentials import give_back
from verigrad.config.overrides import as_overrides
from verigrad.experiments.arms import Arms, start_subprocess
from verigrad.experiments.launch import Launch
from verigrad.experiments.plans import kind_of
from verigrad.experiments.trial import run_trial, split_name
from verigrad.experiments.workspace import Workspace
from verigrad.loop.runtime import Stages
from verigrad.orchestration.artifacts import Artifacts, key_prefix
from verigrad.orchestration.deployments import WorkerRun
from verigrad.orchestration.parameters import check_parameters
from verigrad.orchestration.workspace_stages import with_stages
from verigrad.report.comparison_view import as_markdown, conclusion, write_comparison
from verigrad.report.view import escape
from verigrad.store.files import read_json
from verigrad.util.errors import repeat_lost_stops
from verigrad.util.redaction import redact
from verigrad.util.terminal import show_log

__all__ = ["Comparison", "Training", "is_scoring", "plain_stages", "run_name", "training"]


class Training(Launch):
    """A run whose folder is locked. `training` makes it.

    Its steps are `train`, `try_for_promotion`, `write_report` and `record_in_dvc`. Each does nothing in a continual
    run that is skipped, so a flow need not ask.
    """

    def train(self, stages: Mapping[str, Callable[..., pa.Table]]) -> None:
        self.job.stages = with_stages(self.job.stages, stages)
        if not self.skip:
            self.job.run()

    def result(self) -> dict[str, Any]:
        summary = self.skip.as_summary() if self.skip else read_json(self.folder.summary)
        return {"folder": str(self.folder.path.resolve()), **summary}


class _Trial(Training):
    """One of a search's runs. It has no hold-out scores, so there is nothing to report or record."""

    def __init__(self, *launch: Any, stop: int, deployed: bool) -> None:
        super().__init__(*launch, deployed=deployed)
        self._stop = stop

    def train(self, stages: Mapping[str, Callable[..., pa.Table]]) -> None:
        self.job.stages = with_stages(self.job.stages, stages)
        run_trial(self.job, self._stop)

    def write_report(self) -> None:
        pass

    def record_in_dvc(self) -> bool:
        return False


@contextmanager
def training(
    pipeline: str,
    overrides: Sequence[str] | Mapping[str, Any] | None = None,
    out: str | None = None,
    *,
    continual: bool = False,
) -> Iterator[Training]:
    show_log()
    repeat_lost_stops()
    settings, folder = give_back(as_overrides(overrides)), Path(out).expanduser() if out else None
    pipeline, stop = (pipeline, None) if continual else split_name(pipeline)
    with Artifacts(pipeline) as artifacts:
        workspace, deployed = Workspace.enter(), bool(deployment.id)
        if deployed:
            check_parameters(workspace, pipeline, settings, folder)
        if stop:
            run: Training = _Trial(workspace, pipeline, settings, folder, stop=stop, deployed=deployed)
        else:
            run = Training(workspace, pipeline, settings, folder, continual=continual, deployed=deployed)
        with run.locked():
            # A trial shows its progress, and leaves out the results that `artifacts` would show at the end.
            run.job.watcher = (Artifacts(pipeline) if stop else artifacts).watch(run)
            yield run


def plain_stages(runtime: Any) -> Stages:
    """A language model's or a control pipeline's, whichever `runtime` belongs to."""
    return kind_of(runtime.config).stages


def is_scoring(runtime: Any) -> bool:
    """Whether `roll_out` and `verify` are being called for held-back tasks, and not for a round's."""
    return bool(getattr(runtime, "is_scoring", False))


def run_name() -> str:
    """A comparison's arm has its seed in its name."""
    name, overrides = flow_run.parameters["pipeline"], flow_run.parameters.get("overrides")
    return redact(" ".join([name, *as_overrides(overrides)])) if "/" in name else str(name)


class Comparison:
    def __init__(self, name: str) -> None:
        show_log()
        repeat_lost_stops()
        self._arms = Arms(Workspace.enter(), name)

    def run(self, jobs: int = 1, *, workers: bool = False) -> None:
        jobs, server = max(jobs, 1), {"PREFECT_API_URL": str(get_current_settings().api.url)}
        self._arms.run(WorkerRun if workers else lambda run: start_subprocess(run, jobs, server), jobs)

    def report(self) -> dict[str, Any]:
        results, prefix = self._arms.results(), f"{key_prefix(self._arms.name)}-comparison"
        view = self._arms.view
        plots = write_comparison(view, results, self._arms.reports)
        create_table_artifact(view.score_rows(results), f"{prefix}-table", "Hold-out scores of each arm")
        page = as_markdown(view, results, plots, lambda plot: plot.data_url)
        create_markdown_artifact(page, f"{prefix}-report", escape(conclusion(view, results)))
        return results
