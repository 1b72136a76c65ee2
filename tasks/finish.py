"""What follows the last round, as tasks."""

from prefect import task

from tasks import UNCACHED
from verigrad.report.page import write_report
from verigrad.store.dvc_record import record_in_dvc
from verigrad.store.run_folder import RunFolder
from verigrad.workspace import Workspace


@task(name="write report", **UNCACHED)
def report_run(folder: RunFolder) -> None:
    write_report(folder)


@task(name="record in DVC", **UNCACHED)
def record_run(workspace: Workspace, folder: RunFolder) -> bool:
    return record_in_dvc(workspace, folder.path)
