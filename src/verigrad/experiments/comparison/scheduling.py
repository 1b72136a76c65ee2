"""Run the arms that are not finished, a few at a time."""

import logging
import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from typing import Protocol

from verigrad.experiments.comparison.arms import ArmRun, Arms
from verigrad.util.errors import InputError, RunError
from verigrad.util.lifeline import owner_environment

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
_BAD_INPUT = 2


class Started(Protocol):
    def poll(self) -> int | None:
        """None while it runs, and then its exit status."""

    def terminate(self) -> None: ...


def run_arms(arms: Arms, start: Callable[[ArmRun], Started], jobs: int) -> None:
    """One that fails does not hold up the others."""
    arms.refuse_other_holdouts()
    waiting = [run for run in arms.runs if not run.is_finished]
    logger.info("%d of %d runs are finished already.", len(arms.runs) - len(waiting), len(arms.runs))
    running: list[tuple[ArmRun, Started]] = []
    failed: dict[str, int] = {}
    try:
        while waiting or running:
            while waiting and len(running) < jobs:
                run = waiting.pop(0)
                logger.info("Starting %s. After it, %d are waiting.", run, len(waiting))
                arms.share_baseline(run)
                running.append((run, start(run)))
            time.sleep(_POLL_SECONDS)
            for run, started in list(running):
                if (status := started.poll()) is not None:
                    running.remove((run, started))
                    failed |= {str(run): status} if status else {}
    finally:
        for _, started in running:
            started.terminate()
    if failed:
        error = InputError if set(failed.values()) == {_BAD_INPUT} else RunError
        raise error(f"These runs failed, and the same command tries them again: {'; '.join(failed)}.")
    for run in (run for run in arms.runs if not run.is_finished):
        raise RunError(
            f"{run} ended, but {run.folder.path} does not hold it. Workers must share this workspace's folder, and "
            "pipelines.yaml must not change during a comparison."
        )


class OwnProcess:
    """Each run has one, so that its peak memory is its own."""

    def __init__(self, run: ArmRun, jobs: int, environment: Mapping[str, str] | None) -> None:
        """`environment` names a Prefect server. Without one, the stages are called directly."""
        arguments = ["run", run.plan.name, "--set", *run.overrides, "--out", str(run.folder.path)]
        threads = {"OMP_NUM_THREADS": str(max(1, _cores() // jobs))} if jobs > 1 else {}
        self._process = subprocess.Popen(
            [sys.executable, "-m", "verigrad", *arguments, *([] if environment else ["--no-prefect"])],
            env={**threads, **os.environ, **(environment or {}), **owner_environment()},
            stdout=subprocess.DEVNULL,
        )

    def poll(self) -> int | None:
        return self._process.poll()

    def terminate(self) -> None:
        self._process.terminate()
        self._process.wait()


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
