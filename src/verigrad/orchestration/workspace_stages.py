"""Run a workspace's edited stages outside a flow, so that a command samples and judges as its runs do."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

from verigrad.experiments.workspace import Workspace
from verigrad.loop.kind import Kind
from verigrad.loop.runtime import Stages
from verigrad.store.side_inputs import pin_modules
from verigrad.util.errors import InputError, suggest

logger = logging.getLogger(__name__)


@contextmanager
def workspace_stages(kind: Kind) -> Iterator[Stages]:
    """The current workspace's stages if they were edited, and otherwise the plain ones, which need no Prefect."""
    root = Path.cwd()
    has_flows = (root / "pipelines.yaml").exists() and (root / "flows" / "train.py").exists()
    edited = pin_modules(root, ["tasks.stages"]) if has_flows else {}
    if not edited:
        yield kind.stages
        return
    logger.info("Using the stages as %s has them.", min(edited))
    with Workspace(root).flows():
        tasks = import_module("tasks.stages").STAGES
        from prefect.logging import disable_run_logger

        with disable_run_logger():
            yield with_stages(kind.stages, {name: getattr(task, "fn", task) for name, task in tasks.items()})


def with_stages(stages: Stages, own: Mapping[str, Callable[..., Any]]) -> Stages:
    """A stage that is left out runs plainly, so a later release can add one."""
    if unknown := sorted(own.keys() - vars(stages).keys()):
        raise InputError(f"There is no stage '{unknown[0]}'. {suggest(unknown[0], vars(stages))}")
    return replace(stages, **own)
