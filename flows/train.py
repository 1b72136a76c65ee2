"""The training flow."""

from pathlib import Path
from typing import Any

from prefect import flow

from tasks.finish import record_run, report_run
from tasks.stages import STAGES
from verigrad.loop.job import Job
from verigrad.loop.plan import Plan
from verigrad.store.files import read_json
from verigrad.store.run_folder import RunFolder
from verigrad.workspace import Workspace


@flow(name="train", flow_run_name="{pipeline}", persist_result=False)
def train(pipeline: str, overrides: list[str] | None = None, out: str | None = None) -> dict[str, Any]:
    """Run a pipeline of pipelines.yaml, with each stage of each round as a task, and return its summary."""
    workspace = Workspace.find()
    plan = Plan.resolve(workspace.pipelines, pipeline, overrides or [])
    folder = RunFolder(workspace.folder_for(pipeline, overrides or [], Path(out) if out else None))
    with folder.locked():
        Job(plan, folder, STAGES).run()
        report_run(folder)
        record_run(workspace, folder)
    return read_json(folder.summary)
