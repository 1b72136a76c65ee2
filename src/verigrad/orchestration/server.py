"""Start a flow, with a Prefect server to report to: the configured one, or one of our own on 127.0.0.1."""

import contextlib
import logging
import os
import socket
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from importlib import import_module
from pathlib import Path
from typing import Any
from urllib.request import getproxies

import httpx
from prefect.client.orchestration import get_client
from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogWorker
from prefect.settings import PREFECT_API_URL, get_current_settings, temporary_settings

from verigrad.util.errors import InputError, RunError
from verigrad.util.processes import ChildProcess

logger = logging.getLogger("verigrad.flows")

# The first start builds Prefect's database, which is slow on a small machine.
_START_SECONDS = 180
_DRAIN_SECONDS = 10


@contextlib.contextmanager
def prefect_server(port: int | None = None) -> Iterator[Callable[[], None]]:
    """The configured server. Failing that, one with its UI and scheduler on `port`, or else a temporary one.

    Yields a function that waits until the server answers, so that other work can overlap its start.
    """
    try:
        if get_current_settings().api.url:
            check_configured_server()
            yield lambda: None
        else:
            with contextlib.closing(_OwnServer(port)) as server, temporary_settings({PREFECT_API_URL: server.api}):
                yield server.wait_until_ready
    except httpx.TransportError as error:
        raise RunError(
            f"The Prefect server stopped answering ({type(error).__name__}). What was finished is kept: "
            "run the command again once it is back, or with --no-prefect."
        ) from error


def server_fault() -> str | None:
    with get_client(sync_client=True) as client:
        error = client.api_healthcheck()
    return type(error).__name__ if error else None


def check_configured_server() -> None:
    if fault := server_fault():
        raise RunError(
            f"The Prefect server that PREFECT_API_URL names does not answer ({fault}). Start it, or unset that setting."
        )


class _OwnServer:
    """A Prefect server that is started again if it dies. This process holds the socket, so requests wait for it."""

    def __init__(self, port: int | None) -> None:
        try:
            self._listener = socket.create_server(("127.0.0.1", port or 0))
        except OSError as error:
            raise InputError(
                f"--port {port}: {os.strerror(error.errno or 0)}. Choose another, or set PREFECT_API_URL "
                "to use a Prefect server that is there."
            ) from error
        self.api = f"http://127.0.0.1:{self._listener.getsockname()[1]}/api"
        self._kind = "temporary" if port is None else "full"
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115 - closed with the server
        self._is_ready = False
        self._is_closing = False
        self._changing = threading.Lock()
        # A proxy that the machine uses for downloads cannot reach this server.
        os.environ["no_proxy"] = ",".join(filter(None, [getproxies().get("no"), "127.0.0.1"]))
        logger.info("Starting a temporary Prefect server." if port is None else "Starting a Prefect server.")
        self._process = self._start()
        threading.Thread(target=self._keep_alive, daemon=True).start()

    def _start(self) -> ChildProcess:
        settings = {
            "PREFECT_SERVER_UI_API_URL": "/api",
            # A lease that is held in memory is lost in a restart, and Prefect then ends the run that held it.
            "PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE": "prefect.server.concurrency.lease_storage.filesystem",
        }
        if self._kind == "temporary":
            # The catalogue of blocks is for the UI, and takes a second to write. Prefect must not note it as written.
            settings["PREFECT_SERVER_REGISTER_BLOCKS_ON_START"] = "false"
            settings["PREFECT_SERVER_MEMOIZE_BLOCK_AUTO_REGISTRATION"] = "false"
        descriptor = self._listener.fileno()
        return ChildProcess(
            [sys.executable, "-P", Path(__file__).with_name("server_process.py"), str(descriptor), self._kind],
            env=settings | os.environ,
            stdout=self._log,
            stderr=self._log,
            pass_fds=[descriptor],
        )

    def _keep_alive(self) -> None:
        while True:
            status = self._process.wait()
            with self._changing:
                if self._is_closing:
                    return
                if not self._is_ready:
                    # Ends the request that waits for it.
                    self._listener.close()
                    return
                logger.warning("The Prefect server ended with status %d, and is being started again.", status)
                self._process = self._start()

    def wait_until_ready(self) -> None:
        try:
            auth = get_current_settings().api.auth_string
            credentials = httpx.BasicAuth(*auth.get_secret_value().split(":", 1)) if auth else None
            httpx.get(f"{self.api}/health", auth=credentials, timeout=_START_SECONDS).raise_for_status()
        except httpx.HTTPError as error:
            self._log.seek(0)
            cause = [str(error), *self._log.read().strip().splitlines()][-1]
            raise RunError(f"The Prefect server did not start ({cause}). `--no-prefect` runs without.") from error
        self._is_ready = True

    def close(self) -> None:
        try:
            # Logs and task states are sent in the background, and would be retried for a minute at exit.
            APILogWorker.drain_all(_DRAIN_SECONDS)
            EventsWorker.drain_all(_DRAIN_SECONDS)
        finally:
            with self._changing:
                self._is_closing = True
            with self._listener, self._log:
                self._process.stop()


def start_flow(name: str, *arguments: object) -> Any:
    """Run a workspace's flow in this process. Call it inside `workspace.flows()`."""
    with prefect_server() as wait_until_ready:
        # Importing the flow imports torch, which takes about as long as the server's start.
        flow = getattr(import_module(f"flows.{name}"), name)
        wait_until_ready()
        return flow(*arguments)


def start_comparison(name: str, jobs: int, *, workers: bool) -> None:
    if workers and not get_current_settings().api.url:
        raise InputError("--workers: set PREFECT_API_URL to the server of `verigrad serve` or `verigrad deploy`.")
    start_flow("compare", name, jobs, workers)
