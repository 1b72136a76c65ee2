"""End a process when the one that started it ends. One that is killed outright cannot end its children itself."""

import contextlib
import os
import signal
import threading
import time

_OWNER = "VERIGRAD_OWNER_PID"
_POLL_SECONDS = 0.5
# To note its status. Prefect would go on for minutes, retrying a server that has gone with the owner.
_PATIENCE_SECONDS = 10


def owner_environment() -> dict[str, str]:
    """The variables that make a child end with this process."""
    return {_OWNER: str(os.getpid())}


def end_with_owner() -> None:
    """Watch the process that gave this one its `owner_environment`, if any did."""
    if owner := os.environ.pop(_OWNER, None):
        end_with(int(owner))


def end_with(pid: int) -> None:
    """Once that process has ended, stop this one as `kill` would, and then by force."""
    import psutil

    def watch() -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            owner = psutil.Process(pid)
            while owner.is_running() and owner.status() != psutil.STATUS_ZOMBIE:
                time.sleep(_POLL_SECONDS)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(_PATIENCE_SECONDS)
        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()
