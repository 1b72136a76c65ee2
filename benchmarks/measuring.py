"""Time a command from its start to its exit, and watch its memory."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from threading import Event
from typing import NamedTuple

import psutil

VERIGRAD = (sys.executable, "-m", "verigrad")


class Cost(NamedTuple):
    seconds: float
    # Of the whole process tree, Prefect's server included, read twice a second.
    peak_rss_mb: int


def measure(
    command: Sequence[str | Path], cwd: Path, environment: dict[str, str] | None = None, stop: Event | None = None
) -> Cost:
    """Until the command ends, or `stop` is set."""
    started, peak, stopped = time.perf_counter(), 0, False
    with subprocess.Popen(command, cwd=cwd, env=environment, stdout=sys.stderr) as run:
        while run.returncode is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                parent = psutil.Process(run.pid)
                peak = max(peak, sum(each.memory_info().rss for each in (parent, *parent.children(recursive=True))))
            with contextlib.suppress(subprocess.TimeoutExpired):
                run.wait(0.5)
            if stop and stop.is_set() and not stopped:
                run.terminate()
                stopped = True
    if run.returncode and not stopped:
        sys.exit(f"{command} failed")
    return Cost(round(time.perf_counter() - started, 1), peak >> 20)


@contextlib.contextmanager
def new_workspace(checkout: Path | None = None) -> Iterator[tuple[Path, dict[str, str]]]:
    """With an environment in which Prefect has never run, so that building its database is counted.

    Given a `checkout`, the workspace and the environment have that one's verigrad.
    """
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary, "my workspace")
        environment = {name: value for name, value in os.environ.items() if not name.startswith("PREFECT_")}
        if checkout:
            environment["PYTHONPATH"] = str(checkout / "src")
        subprocess.run([*VERIGRAD, "init", root], env=environment, check=True, capture_output=True)
        yield root, environment | {"PREFECT_HOME": str(Path(temporary, "prefect"))}
