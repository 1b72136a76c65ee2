"""The Prefect server that a flow started from the command line reports to."""

import logging
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.request import getproxies

import httpx
from prefect.client.orchestration import get_client
from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogWorker
from prefect.settings import PREFECT_API_URL, get_current_settings, temporary_settings

from verigrad.errors import RunError

logger = logging.getLogger("verigrad.flows")

# The first start builds Prefect's database, which is slow on a small machine.
_START_SECONDS = 180
_STOP_SECONDS = 10


@contextmanager
def prefect_server() -> Iterator[Callable[[], None]]:
    """The configured server, or else a temporary one on 127.0.0.1.

    Yields a function that waits until the server answers, so that other work can overlap its start.
    """
    if get_current_settings().api.url:
        _check_configured_server()
        yield lambda: None
        return

    logger.info("Starting a temporary Prefect server.")
    # A proxy that the machine uses for downloads cannot reach this server.
    os.environ["no_proxy"] = ",".join(filter(None, [getproxies().get("no"), "127.0.0.1"]))
    with tempfile.TemporaryFile("w+") as log:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            url = f"http://127.0.0.1:{listener.getsockname()[1]}/api"
            process = subprocess.Popen(
                [sys.executable, "-P", Path(__file__).with_name("temporary_server.py"), str(listener.fileno())],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=[listener.fileno()],
                # Out of Ctrl-C's reach, so that it is still there to hear how the flow ended.
                start_new_session=True,
            )

        def wait_until_ready() -> None:
            try:
                # The socket already listens, so this one request waits for the server.
                httpx.get(f"{url}/health", timeout=_START_SECONDS).raise_for_status()
            except httpx.HTTPError as error:
                log.seek(0)
                cause = [str(error), *log.read().strip().splitlines()][-1]
                raise RunError(f"The temporary Prefect server did not start ({cause}). Try --no-prefect.") from error

        try:
            with temporary_settings({PREFECT_API_URL: url}):
                yield wait_until_ready
        finally:
            _stop(process)


def _stop(process: subprocess.Popen[bytes]) -> None:
    try:
        # Logs and task states are sent in the background, and would be retried for a minute at exit.
        APILogWorker.drain_all(_STOP_SECONDS)
        EventsWorker.drain_all(_STOP_SECONDS)
        process.communicate(timeout=_STOP_SECONDS)
    except subprocess.TimeoutExpired:
        pass
    finally:
        process.kill()
        process.wait()


def _check_configured_server() -> None:
    with get_client(sync_client=True) as client:
        if error := client.api_healthcheck():
            raise RunError(
                f"The Prefect server that PREFECT_API_URL names does not answer ({type(error).__name__}). "
                "Start it, unset that setting, or use --no-prefect."
            )
