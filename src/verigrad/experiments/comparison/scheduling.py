"""Run the arms that are not finished, a few at a time."""

import contextlib
import contextvars
import logging
import os
import subprocess
import sys
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from typing import Protocol

from verigrad.experiments.comparison.arms import ArmRun, Arms
from verigrad.util.errors import InputError, RunError
from verigrad.util.processes import ChildProcess

logger = logging.getLogger(__name__)

_BAD_INPUT = 2


class Started(Protocol):
    """A run that is under way, in a process or on one of Prefect's workers."""

    def wait(self) -> int:
        """Wait until it ends, and return its exit status."""

    def terminate(self) -> None:
        """Stop it, unless it has ended."""


def run_arms(arms: Arms, start: Callable[[ArmRun], Started], jobs: int) -> None:
    """Run those that are not finished, `jobs` at a time. One that fails does not hold up the others."""
    arms.refuse_other_holdouts()
    waiting = [run for run in arms.runs if not run.is_finished]
    logger.info("%d of %d runs are finished already.", len(arms.runs) - len(waiting), len(arms.runs))
    statuses: dict[str, Future[int]] = {}
    running: set[Future[int]] = set()
    # The threads only wait. Runs are started and stopped in this one, which is where Ctrl-C lands.
    with ThreadPoolExecutor(jobs) as pool, contextlib.ExitStack() as stopping:
        while waiting or running:
            if waiting and len(running) < jobs:
                run = waiting.pop(0)
                logger.info("Starting %s. After it, %d are waiting.", run, len(waiting))
                arms.share_baseline(run)
                started = start(run)
                stopping.callback(started.terminate)
                statuses[str(run)] = pool.submit(contextvars.copy_context().run, started.wait)
                running.add(statuses[str(run)])
            else:
                ended = next(as_completed(running))
                running.remove(ended)
                # Raises if Prefect's server has been lost.
                ended.result()
    failed = {name: status.result() for name, status in statuses.items() if status.result()}
    if failed:
        error = InputError if set(failed.values()) == {_BAD_INPUT} else RunError
        raise error(f"These runs failed, and the same command tries them again: {'; '.join(failed)}.")
    for run in arms.runs:
        if not run.is_finished:
            raise RunError(
                f"{run} ended, but {run.folder.path} does not hold it. Workers must share this workspace's folder, "
                "and pipelines.yaml must not change during a comparison."
            )


def start_subprocess(run: ArmRun, jobs: int, environment: Mapping[str, str] | None) -> ChildProcess:
    """Start a run in a process of its own, so that its peak memory is its own.

    `environment` names a Prefect server. Without one, the stages are called directly.
    """
    arguments = ["run", run.plan.name, "--set", *run.overrides, "--out", str(run.folder.path)]
    threads = {"OMP_NUM_THREADS": str(max(1, _cores() // jobs))} if jobs > 1 else {}
    return ChildProcess(
        [sys.executable, "-m", "verigrad", *arguments, *([] if environment else ["--no-prefect"])],
        env={**threads, **os.environ, **(environment or {})},
        stdout=subprocess.DEVNULL,
    )


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
