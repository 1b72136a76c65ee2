"""`verigrad run`."""

import importlib
import os
import signal
import sys
from pathlib import Path

from verigrad.errors import RunError
from verigrad.loop.plan import Plan
from verigrad.store.run_folder import RunFolder
from verigrad.terminal import show_log
from verigrad.workspace import Workspace, find_root


def enter_workspace() -> Workspace:
    """Paths in pipelines.yaml start from its folder, as they do under DVC and Prefect."""
    show_log()
    root = find_root()
    os.chdir(root)
    return Workspace(root)


def run_pipeline(name: str, overrides: list[str], out: Path | None, *, prefect: bool) -> None:
    out = out and out.expanduser().resolve()
    workspace = enter_workspace()
    # Whatever can be refused is refused now, before anything slow starts or is written.
    plan = Plan.resolve(workspace.pipelines, name, overrides)
    folder = RunFolder(workspace.folder_for(name, overrides, out))
    plan.refuse_to_overwrite(folder)
    # `kill` stops a run as Ctrl-C does, so that it notes its status and takes its server down.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        if prefect:
            _run_flow(workspace, name, overrides, folder)
        else:
            _run_directly(workspace, plan, folder)
    except KeyboardInterrupt as error:
        raise RunError("Interrupted. The same command resumes after the last finished round.") from error

    from verigrad.report.closing import print_closing_table

    print_closing_table(folder)


def _run_directly(workspace: Workspace, plan: Plan, folder: RunFolder) -> None:
    from verigrad.loop.job import Job
    from verigrad.report.page import write_report
    from verigrad.stages import Stages
    from verigrad.store.dvc_record import record_in_dvc

    with folder.locked():
        Job(plan, folder, Stages()).run()
        write_report(folder)
        record_in_dvc(workspace, folder.path)


def _run_flow(workspace: Workspace, name: str, overrides: list[str], folder: RunFolder) -> None:
    # Prefect's line for every task would bury the progress bar. Its UI still gets them.
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    os.environ.setdefault("PREFECT_LOGGING_EXTRA_LOGGERS", "verigrad")
    sys.path.insert(0, str(workspace.flows_root()))
    with importlib.import_module("flows.server").prefect_server() as wait_until_ready:
        # Importing the flow imports torch, which takes about as long as the server's start.
        flow = importlib.import_module("flows.train").train
        wait_until_ready()
        flow(name, overrides, str(folder.path))
