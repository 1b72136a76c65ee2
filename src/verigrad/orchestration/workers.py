"""A comparison's run, handed to whatever serves the deployments."""

from typing import Any

from prefect.client.orchestration import get_client
from prefect.deployments import run_deployment
from prefect.exceptions import ObjectNotFound
from prefect.states import Cancelled, Cancelling

from verigrad.experiments.comparison.arms import ArmRun
from verigrad.orchestration.deployments import ARMS_DEPLOYMENT
from verigrad.util.errors import InputError


class OnWorker:
    def __init__(self, run: ArmRun) -> None:
        parameters = {"pipeline": run.plan.name, "overrides": run.overrides, "out": str(run.folder.path)}
        try:
            submitted: Any = run_deployment(f"train/{ARMS_DEPLOYMENT}", parameters=parameters, timeout=0)
        except ObjectNotFound as error:
            raise InputError("The server has no deployment for arms. Run `verigrad serve` or `deploy`.") from error
        self._id = submitted.id

    def poll(self) -> int | None:
        with get_client(sync_client=True) as client:
            state = client.read_flow_run(self._id).state
        return int(not state.is_completed()) if state and state.is_final() else None

    def terminate(self) -> None:
        with get_client(sync_client=True) as client:
            if (state := client.read_flow_run(self._id).state) and not state.is_final():
                client.set_flow_run_state(self._id, Cancelled() if state.is_scheduled() else Cancelling())
