"""A workspace under `verigrad serve`, driven as a user would: by Prefect's command line and its API."""

import os
import re
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import psutil
from tiny import command

BIN = Path(sys.executable).parent
ENDED = ("COMPLETED", "FAILED", "CRASHED", "CANCELLED")


def wait_for(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.5)
    return found


@contextmanager
def background(*arguments, cwd, log, **environment):
    """Stopped as `kill` would, and then with whatever it started."""
    # Prefect looks for work every 10 seconds unless told otherwise.
    eager = {"PREFECT_RUNNER_POLL_FREQUENCY": "1", "PREFECT_WORKER_QUERY_SECONDS": "1"}
    with log.open("w") as file:
        process = psutil.Popen(
            [BIN / arguments[0], *arguments[1:]],
            cwd=cwd,
            env={**os.environ, **eager, **environment},
            stdout=file,
            stderr=subprocess.STDOUT,
        )
    try:
        yield process
    finally:
        family = [process, *process.children(recursive=True)] if process.poll() is None else []
        if family:
            process.send_signal(signal.SIGTERM)
        for survivor in psutil.wait_procs(family, timeout=45)[1]:
            survivor.kill()


@contextmanager
def serving(root, **environment):
    log = root.parent / "serve.log"
    environment["PREFECT_HOME"] = str(root.parent / "prefect")
    with background("verigrad", "serve", "--port", "0", cwd=root, log=log, **environment) as process:

        def announced():
            assert process.poll() is None, log.read_text()
            return re.search(r"PREFECT_API_URL=(\S+)", log.read_text())

        yield Served(root, wait_for(announced)[1], process, log)


class Served:
    def __init__(self, root, api, process, log):
        self.root, self.api, self.process, self.log = root, api, process, log

    def call(self, method, route, body=None):
        def answer():
            # 503 means that the database is busy, and Prefect's own client tries again too.
            response = httpx.request(method, self.api + route, json=body, timeout=120)
            return response.status_code != 503 and response

        response = wait_for(answer).raise_for_status()
        return response.json() if response.content else None

    def command(self, *arguments, program="prefect"):
        result = command(*arguments, cwd=self.root, program=program, env={**os.environ, "PREFECT_API_URL": self.api})
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def start(self, pipeline, *options):
        return re.search(r"UUID: (\S+)", self.command("deployment", "run", f"train/{pipeline}", *options))[1]

    def state(self, run):
        return self.call("GET", f"/flow_runs/{run}")["state"]

    def end_of(self, run):
        wait_for(lambda: self.state(run)["type"] in ENDED)
        return self.state(run)["type"]

    def runs_of(self, pipeline):
        wanted = {"deployments": {"name": {"any_": [pipeline]}}, "sort": "EXPECTED_START_TIME_ASC"}
        return self.call("POST", "/flow_runs/filter", wanted)

    def artifacts_of(self, run):
        found = self.call("POST", "/artifacts/filter", {"artifacts": {"flow_run_id": {"any_": [run]}}})
        assert len({artifact["key"] for artifact in found}) == len(found)
        return {artifact["key"]: artifact for artifact in found}
