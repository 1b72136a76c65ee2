"""The process of a tracker's client. It reads one request a line, and answers each with null or with what failed."""

import json
import os
import sys
from typing import Any

from filelock import FileLock

from verigrad.report.trackers.messages import Client, Closing, Step, TrackedRun
from verigrad.util.telemetry import turn_off_telemetry


def _open(run: TrackedRun) -> Client:
    if run.tracker == "mlflow":
        from verigrad.report.trackers.mlflow_client import Mlflow

        return Mlflow(run)
    if run.tracker == "tensorboard":
        from verigrad.report.trackers.tensorboard_client import TensorBoard

        return TensorBoard(run)
    from verigrad.report.trackers.wandb_client import WeightsAndBiases

    return WeightsAndBiases(run)


def main(lock: str) -> None:
    turn_off_telemetry()
    replies = os.fdopen(os.dup(1), "w")
    # What a client prints is no reply.
    os.dup2(2, 1)
    requests = map(json.loads, sys.stdin)

    def reply(failure: str | None = None) -> None:
        print(json.dumps(failure), file=replies, flush=True)

    try:
        run = TrackedRun(*next(requests))
        # The process of a run that was killed may still be writing.
        with FileLock(lock):
            client = _open(run)
            reply()
            for request in requests:
                _serve(client, request)
                reply()
    except Exception as error:
        reply(f"{type(error).__name__}: {error}")


def _serve(client: Client, request: dict[str, Any]) -> None:
    if "steps" in request:
        client.log([Step(*step) for step in request["steps"]])
    else:
        status, scores = request["closing"]
        client.close(Closing(status, scores and Step(*scores)))


if __name__ == "__main__":
    main(sys.argv[1])
