"""`verigrad run`."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from verigrad.experiments.torchrun import is_follower
from verigrad.store.run_folder import RunFolder
from verigrad.util.errors import RunError, stop_behind
from verigrad.util.terminal import printable


def stop_like_ctrl_c() -> None:
    """Make `kill` and a closed terminal act as Ctrl-C, so that a run notes its status and takes its server down."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        # Under `nohup` it is ignored, and should stay so.
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)


@contextmanager
def stopping_cleanly() -> Iterator[None]:
    stop_like_ctrl_c()
    try:
        yield
    except (KeyboardInterrupt, Exception) as error:
        if not stop_behind(error):
            raise
        raise RunError("Interrupted. The same command resumes after the last finished round.") from error


def run_pipeline(name: str, overrides: list[str], out: Path | None, *, prefect: bool, continual: bool) -> None:
    with stopping_cleanly():
        from verigrad.api import run

        finished = run(name, overrides, out=out, prefect=prefect, continual=continual)

    from verigrad.experiments.plans import read_plan
    from verigrad.report.summaries import print_closing_table

    if is_follower():
        return
    if finished.summary["status"] == "skipped":
        print(printable(finished.summary["message"]))
    else:
        folder = RunFolder(finished.folder)
        print_closing_table(folder, read_plan(folder).kind.view)
