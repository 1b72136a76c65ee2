"""Keep a run folder's status true while a step is at work in it."""

import contextlib
from collections.abc import Iterator

from verigrad.errors import InputError, RunError, stop_behind
from verigrad.loop import summary
from verigrad.loop.plan import Plan
from verigrad.store.run_folder import RunFolder


@contextlib.contextmanager
def running(plan: Plan, folder: RunFolder) -> Iterator[None]:
    """Takes down scores and a report that are about to go out of date, and notes a failure."""
    summary.mark_running(plan, folder)
    folder.report.unlink(missing_ok=True)
    try:
        yield
    except BaseException as error:
        stop = stop_behind(error)
        # If the disk is what failed, the first error is the one to report.
        with contextlib.suppress(InputError, RunError):
            summary.mark_stopped(plan, folder, stop or error)
        if stop and stop is not error:
            raise stop from None
        raise
