"""Serve a workspace's deployments until stopped."""

import asyncio
import logging
import os
import shlex
import time
from contextlib import suppress

import httpx
from prefect.client.orchestration import get_client
from prefect.deployments.runner import RunnerDeployment
from prefect.exceptions import ObjectNotFound
from prefect.runner import Runner
from prefect.settings import get_current_settings

from verigrad.experiments.workspace import Workspace
from verigrad.orchestration.deployments import make_deployments, read_schedules
from verigrad.orchestration.server import prefect_server, server_fault
from verigrad.util.processes import owner_environment

logger = logging.getLogger("verigrad.flows")

_RETRY_SECONDS = 10


def serve_workspace(workspace: Workspace, port: int) -> None:
    schedules = read_schedules(workspace)
    if workspace.flows_root() != workspace.root:
        # Each run is a process of its own, which imports the flow afresh.
        paths = [str(workspace.flows_root()), os.environ.get("PYTHONPATH")]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    with prefect_server(port) as wait_until_ready:
        deployments = make_deployments(workspace, schedules)
        wait_until_ready()
        # Nothing could cancel a run that outlived this process.
        os.environ.update(owner_environment())
        try:
            while not _serve(deployments):
                logger.warning("The Prefect server does not answer. Serving goes on when it is back.")
                while server_fault():
                    time.sleep(_RETRY_SECONDS)
        finally:
            _pause(deployments)


def _serve(deployments: list[RunnerDeployment]) -> bool:
    """Serve, and return true if told to stop, or false on losing the server, which Prefect's runner gives up on."""
    runner = Runner(name="verigrad", pause_on_shutdown=False)
    try:
        for deployment in deployments:
            # Stated, so that a deployment which was on a work pool leaves it.
            deployment.work_pool_name = deployment.work_queue_name = None
            runner.add_deployment(deployment)
        _announce(deployments)
        asyncio.run(runner.start())
    except Exception:
        if not server_fault():
            raise
        return runner.stopping
    return True


def _pause(deployments: list[RunnerDeployment]) -> None:
    """Pause the schedules, so that runs do not pile up. A deployment that has moved to a work pool is left alone."""
    with get_client(sync_client=True) as client, suppress(httpx.HTTPError, ObjectNotFound):
        for deployment in deployments:
            current = client.read_deployment_by_name(deployment.full_name)
            if not current.work_pool_name:
                client.pause_deployment(current.id)


def _announce(deployments: list[RunnerDeployment]) -> None:
    settings = get_current_settings()
    api = str(settings.api.url)
    lines = [f"Serving {len(deployments)} deployments. The UI is at {settings.ui_url or api.removesuffix('/api')}"]
    lines += [f"  {each.full_name}{' (scheduled, continual)' if each.schedules else ''}" for each in deployments]
    lines += [
        "To start one, in another terminal:",
        f"  export PREFECT_API_URL={shlex.quote(api)}",
        f"  prefect deployment run {deployments[0].full_name}",
    ]
    print("\n".join(lines), flush=True)
