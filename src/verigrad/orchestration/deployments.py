"""A deployment for each pipeline and each comparison, which this process serves or a work pool is given."""

import asyncio
import logging
import os
import shlex
import threading
import time
from contextlib import suppress
from datetime import datetime, timedelta
from importlib import import_module
from typing import Any
from zoneinfo import ZoneInfo

import httpx
from prefect.client.orchestration import get_client
from prefect.client.schemas.actions import WorkPoolCreate
from prefect.client.schemas.objects import ConcurrencyLimitConfig, ConcurrencyLimitStrategy
from prefect.deployments import run_deployment
from prefect.deployments.runner import RunnerDeployment
from prefect.exceptions import ObjectNotFound
from prefect.runner import Runner
from prefect.schedules import Cron, Interval, Schedule
from prefect.settings import get_current_settings
from prefect.states import Cancelled, Cancelling
from prefect.types.entrypoint import EntrypointType
from prefect.workers.process import ProcessWorker

from verigrad.experiments.arms import ArmRun
from verigrad.experiments.workspace import Workspace
from verigrad.orchestration.server import check_configured_server, prefect_server, server_fault
from verigrad.util.errors import InputError
from verigrad.util.processes import owner_environment
from verigrad.util.telemetry import TELEMETRY_OFF

logger = logging.getLogger("verigrad.flows")

_TAG = "verigrad"
_POLL_SECONDS = 0.5
_RETRY_SECONDS = 10
# No pipeline can have this name.
ARMS_DEPLOYMENT = "(arms)"


def read_schedules(workspace: Workspace) -> dict[str, list[Schedule]]:
    """Each pipeline's schedules. A fault in any pipeline is found now, and not in the middle of the night."""
    if not workspace.pipelines.names:
        raise InputError("pipelines.yaml: has no pipelines.")
    for name in workspace.pipelines.comparison_names:
        for arm in workspace.pipelines.comparison(name).arms:
            workspace.pipelines.resolve(f"{name}/{arm}")
    return {name: _schedules_of(workspace, name) for name in workspace.pipelines.names}


def _schedules_of(workspace: Workspace, name: str) -> list[Schedule]:
    declared = workspace.pipelines.resolve(name).schedule
    if declared.interval:
        # Counted from a fixed Monday's midnight, so that a restart does not put the next run off.
        anchor = datetime(2024, 1, 1, tzinfo=ZoneInfo(declared.timezone))
        return [Interval(timedelta(seconds=declared.interval), anchor_date=anchor, timezone=declared.timezone)]
    try:
        return [Cron(expression, timezone=declared.timezone) for expression in declared.cron]
    except ValueError as error:
        place = workspace.pipelines.place_of(name, [], ("schedule", "cron"))
        raise InputError(f"{place}: schedule.cron: Prefect refuses it: {error}.") from error


def make_deployments(
    workspace: Workspace, schedules: dict[str, list[Schedule]], **options: Any
) -> list[RunnerDeployment]:
    """Make a deployment for each pipeline and each comparison. Call it inside `workspace.flows()`."""
    train, compare = import_module("flows.train").train, import_module("flows.compare").compare
    options = {"entrypoint_type": EntrypointType.MODULE_PATH, "paused": False, "tags": [_TAG], **options}
    deployments = []
    for name, its_schedules in schedules.items():
        # A run that is asked for waits its turn. Runs on a schedule would pile up, so they are dropped.
        on_overlap = ConcurrencyLimitStrategy.CANCEL_NEW if its_schedules else ConcurrencyLimitStrategy.ENQUEUE
        deployments.append(
            RunnerDeployment.from_flow(
                train,
                name=name,
                parameters={"pipeline": name, "continual": bool(its_schedules)},
                schedules=its_schedules,
                concurrency_limit=ConcurrencyLimitConfig(limit=1, collision_strategy=on_overlap),
                **options,
            )
        )
    for name in workspace.pipelines.comparison_names:
        parameters = {"comparison": name, "workers": True}
        deployments.append(
            RunnerDeployment.from_flow(compare, name, parameters=parameters, concurrency_limit=1, **options)
        )
    if workspace.pipelines.comparison_names:
        # Without a limit, so that arms of one pipeline can run side by side.
        deployments.append(RunnerDeployment.from_flow(train, ARMS_DEPLOYMENT, **options))
    return deployments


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


def deploy_to_pool(workspace: Workspace, pool: str, path: str | None) -> list[str]:
    """Put the deployments on a work pool, and return their names. `path` is where its workers find the workspace."""
    schedules = read_schedules(workspace)
    if workspace.flows_root() != workspace.root:
        raise InputError(f"{workspace.root}: has no flows/ for a worker to run. `verigrad init` adds it.")
    if not get_current_settings().api.url:
        raise InputError("A work pool needs a Prefect server that stays up. Set PREFECT_API_URL to one.")
    if path is not None and not os.path.isabs(path):  # noqa: PTH117 - the path is another machine's
        raise InputError(f"--path {path}: expected the workspace's absolute path on the workers.")
    check_configured_server()
    _ensure_pool(pool)
    variables = {
        "working_dir": path or str(workspace.root),
        "env": {**TELEMETRY_OFF, "PREFECT_LOGGING_EXTRA_LOGGERS": "verigrad"},
    }
    deployments = make_deployments(workspace, schedules, work_pool_name=pool, job_variables=variables)
    for deployment in deployments:
        deployment.apply()
    return [deployment.full_name for deployment in deployments]


def _ensure_pool(pool: str) -> None:
    with get_client(sync_client=True) as client:
        try:
            template = ProcessWorker.get_default_base_job_template()
            wanted = WorkPoolCreate(name=pool, type="process", base_job_template=template)
            kind = client.read_work_pool(pool).type
        except ValueError as error:
            raise InputError(f"--pool {pool}: Prefect does not allow that name.") from error
        except ObjectNotFound:
            kind = client.create_work_pool(wanted).type
            logger.info("Created the process pool '%s'.", pool)
    if kind != "process":
        raise InputError(f"--pool {pool}: is a pool of type '{kind}', and these deployments need a process pool.")


class WorkerRun:
    """A comparison's run, handed to whatever serves the deployments."""

    def __init__(self, run: ArmRun) -> None:
        parameters = {"pipeline": run.name, "overrides": run.overrides, "out": str(run.folder.path)}
        try:
            submitted: Any = run_deployment(f"train/{ARMS_DEPLOYMENT}", parameters=parameters, timeout=0)
        except ObjectNotFound as error:
            raise InputError("The server has no deployment for arms. Run `verigrad serve` or `deploy`.") from error
        self._id = submitted.id
        self._is_over = threading.Event()

    def wait(self) -> int:
        """Wait until it ends or is cancelled from here. Returns 0 if it completed, and otherwise 1."""
        with get_client(sync_client=True) as client:
            while not self._is_over.wait(_POLL_SECONDS):
                state = client.read_flow_run(self._id).state
                if state and state.is_final():
                    self._is_over.set()
                    return int(not state.is_completed())
        return 1

    def terminate(self) -> None:
        if self._is_over.is_set():
            return
        self._is_over.set()
        with get_client(sync_client=True) as client:
            state = client.read_flow_run(self._id).state
            if state and not state.is_final():
                client.set_flow_run_state(self._id, Cancelled() if state.is_scheduled() else Cancelling())
