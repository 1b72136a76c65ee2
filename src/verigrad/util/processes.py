"""Processes that end with the one that started them, even if that is killed outright and cannot end them itself."""

import contextlib
import os
import signal
import subprocess
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

# Between SIGTERM and SIGKILL. Prefect would go on for minutes, retrying a server that has gone with its owner.
_GRACE_SECONDS = 10
_OWNER = "VERIGRAD_OWNER_PID"
_POLL_SECONDS = 0.5
# Waits for a line or for the end of its input, and then ends a process group. The system closes that pipe however
# the owner ends. It is a process, since a thread in a child that hangs might never get its turn.
_WATCHDOG = """
group=$1 tenths=$2
read -r _
kill -s TERM -- -$group
while kill -s 0 -- -$group; do
    if [ $((tenths -= 1)) -lt 0 ]; then
        kill -s KILL -- -$group
        exit
    fi
    sleep 0.1
done
"""


class ChildProcess(subprocess.Popen[bytes]):
    """A program that is stopped, with all that it has started, when it is told to be or when this process ends.

    It has a session of its own, so Ctrl-C does not reach it. If it ends by itself, what it started is stopped too.
    """

    def __init__(self, command: Sequence[str | Path], *, grace_seconds: int = _GRACE_SECONDS, **options: Any) -> None:
        options.setdefault("stdin", subprocess.DEVNULL)
        super().__init__(command, start_new_session=True, **options)
        # Another thread closes the watchdog's pipe once the program has ended.
        self._pipe_in_use = threading.RLock()
        self._watchdog = subprocess.Popen(
            ["/bin/sh", "-c", _WATCHDOG, "watchdog", str(self.pid), str(10 * grace_seconds)],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        threading.Thread(target=self._clean_up_after_exit, daemon=True).start()

    def ask_to_stop(self) -> None:
        """Send SIGTERM to it and all that it started, and SIGKILL after the grace period. This does not wait."""
        assert self._watchdog.stdin
        # Either means that the watchdog has ended.
        with self._pipe_in_use, contextlib.suppress(BrokenPipeError, ValueError):
            self._watchdog.stdin.write(b"\n")

    def stop(self) -> None:
        """Ask it to stop, and wait until it has."""
        self.ask_to_stop()
        self._watchdog.wait()
        # In case somebody has killed the watchdog.
        self.kill()
        self.wait()

    def _clean_up_after_exit(self) -> None:
        assert self._watchdog.stdin
        self.wait()
        self.stop()
        with self._pipe_in_use:
            self._watchdog.stdin.close()


def owner_environment() -> dict[str, str]:
    """The variables that make a child end with this process, where a library such as Prefect starts it."""
    return {_OWNER: str(os.getpid())}


def has_owner() -> bool:
    """Whether this process has an `owner_environment` that `end_with_owner` has not yet taken."""
    return _OWNER in os.environ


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
        time.sleep(_GRACE_SECONDS)
        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()
