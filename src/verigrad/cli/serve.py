"""`verigrad serve` and `deploy`."""

import contextlib
import os

from verigrad.cli.run import stop_like_ctrl_c
from verigrad.experiments.workspace import Workspace


def serve_deployments(port: int) -> None:
    workspace = Workspace.enter()
    stop_like_ctrl_c()
    # Nothing else would say here that a run failed or crashed.
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "ERROR")
    with contextlib.suppress(KeyboardInterrupt), workspace.flows():
        from verigrad.orchestration.serving import serve_workspace

        serve_workspace(workspace, port)


def deploy_to_pool(pool: str, path: str | None) -> None:
    workspace = Workspace.enter()
    with workspace.flows():
        from verigrad.orchestration import deployments

        for name in deployments.deploy_to_pool(workspace, pool, path):
            print(name)
