"""The Prefect server that a flow started from the command line reports to."""

import logging
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from prefect.client.orchestration import get_client
from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogWorker
from prefect.server.api.server import SubprocessASGIServer
from prefect.settings import PREFECT_SERVER_ALLOW_EPHEMERAL_MODE, get_current_settings, temporary_settings

from verigrad.errors import RunError

logger = logging.getLogger("verigrad.flows")

# Prefect's own 20 seconds are too few on a small machine, above all while it first builds its database.
_START_SECONDS = 180
_DRAIN_SECONDS = 10


@contextmanager
def prefect_server() -> Iterator[Callable[[], None]]:
    """The configured server, or else a temporary one on 127.0.0.1.

    Yields a function that waits until the server answers, so that other work can overlap its start.
    """
    if get_current_settings().api.url:
        yield _check_configured_server
        return

    logger.info("Starting a temporary Prefect server.")
    server = SubprocessASGIServer()
    with ThreadPoolExecutor(1) as pool:
        starting = pool.submit(server.start, _START_SECONDS)

        def wait_until_ready() -> None:
            if error := starting.exception():
                raise RunError(f"The temporary Prefect server did not start: {error} Try --no-prefect.") from error

        try:
            # With no URL set, Prefect's client finds this same server.
            with temporary_settings({PREFECT_SERVER_ALLOW_EPHEMERAL_MODE: True}):
                yield wait_until_ready
        finally:
            if not starting.exception():
                # Logs and task states are sent in the background, and would be retried for a minute at exit.
                APILogWorker.drain_all(_DRAIN_SECONDS)
                EventsWorker.drain_all(_DRAIN_SECONDS)
            server.stop()


def _check_configured_server() -> None:
    with get_client(sync_client=True) as client:
        if error := client.api_healthcheck():
            raise RunError(
                f"The Prefect server that PREFECT_API_URL names does not answer ({type(error).__name__}). "
                "Start it, unset that setting, or use --no-prefect."
            )
