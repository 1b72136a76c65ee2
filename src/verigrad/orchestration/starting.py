"""Start a workspace's flow in this process, with a server to report to. Call these inside `workspace.flows()`."""

from importlib import import_module
from typing import Any

from prefect.settings import get_current_settings

from verigrad.orchestration.server import prefect_server
from verigrad.util.errors import InputError


def start_flow(name: str, *arguments: object) -> Any:
    with prefect_server() as wait_until_ready:
        # Importing the flow imports torch, which takes about as long as the server's start.
        flow = getattr(import_module(f"flows.{name}"), name)
        wait_until_ready()
        return flow(*arguments)


def start_comparison(name: str, jobs: int, *, workers: bool) -> None:
    if workers and not get_current_settings().api.url:
        raise InputError("--workers: set PREFECT_API_URL to the server of `verigrad serve` or `verigrad deploy`.")
    start_flow("compare", name, jobs, workers)
