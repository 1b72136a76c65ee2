"""The commands for pipelines on a schedule: `verigrad serve`, `deploy`, `history` and `rollback`."""

import contextlib
import os

from verigrad.cli.run import stop_like_ctrl_c
from verigrad.experiments.continual.line import History, history_rows
from verigrad.experiments.workspace import Workspace
from verigrad.report.view import name_of
from verigrad.util.errors import InputError, suggest
from verigrad.util.terminal import plain_table, results_console


def serve_deployments(port: int) -> None:
    workspace = Workspace.enter()
    stop_like_ctrl_c()
    # Nothing else would say here that a run failed or crashed.
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "ERROR")
    with contextlib.suppress(KeyboardInterrupt), workspace.flows():
        from verigrad.orchestration.deployments import serve_workspace

        serve_workspace(workspace, port)


def deploy_to_pool(pool: str, path: str | None) -> None:
    workspace = Workspace.enter()
    with workspace.flows():
        from verigrad.orchestration import deployments

        for name in deployments.deploy_to_pool(workspace, pool, path):
            print(name)


def print_history(name: str) -> None:
    history = _history_of(name)
    history.mend_link()
    results_console().print(plain_table(history_rows(history.events())))
    print("Counts go from the incumbent's right answers to the candidate's, on the same tasks.")
    where = f": {history.promoted.absolute()}" if history.incumbent() else "."
    print(f"The incumbent is {name_of(history.incumbent())}{where}")


def roll_back(name: str, to: int | None) -> None:
    print(_history_of(name).roll_back(to).message)


def _history_of(name: str) -> History:
    workspace = Workspace.enter()
    history = History(workspace.line_of(name))
    if history.events():
        return history
    if name not in workspace.pipelines.names:
        raise InputError(f"There is no pipeline '{name}'. {suggest(name, workspace.pipelines.names)}")
    raise InputError(f"{history.path}: has no finished generation. A schedule or `verigrad run --continual` makes one.")
