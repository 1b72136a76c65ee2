"""A child process takes all that it started along, however it or its owner ends."""

import signal
import subprocess
import sys

import psutil
import pytest
from served import wait_for
from vllm_servers import are_gone

from verigrad.util.processes import ChildProcess

FAMILY = "sleep 600 & sleep 600 & echo; wait"
DEAF_FAMILY = f"trap '' TERM; {FAMILY}"


@pytest.mark.parametrize(
    ("script", "end", "status"),
    [
        (FAMILY, ChildProcess.stop, -signal.SIGTERM),
        (f"trap 'sleep 0.2; exit 3' TERM; {FAMILY}", ChildProcess.stop, 3),
        (DEAF_FAMILY, ChildProcess.stop, -signal.SIGKILL),
        (FAMILY, ChildProcess.kill, -signal.SIGKILL),
    ],
    ids=["stopped", "given time to clean up", "deaf to SIGTERM", "dead of another cause"],
)
def test_what_a_child_started_ends_with_it(script, end, status):
    grace = 1 if script == DEAF_FAMILY else 60
    with ChildProcess(["sh", "-c", script], grace_seconds=grace, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        started = psutil.Process(child.pid).children()
        assert len(started) == 2
        # Until then each is a copy of the shell, with the shell's handler.
        wait_for(lambda: {each.name() for each in started} == {"sleep"})
        end(child)
    assert child.returncode == status
    wait_for(lambda: are_gone(started), 30)
    child.stop()


def test_a_child_and_what_it_started_end_when_the_owner_is_killed_outright():
    script = (
        "from verigrad.util.processes import ChildProcess\n"
        f"child = ChildProcess(['sh', '-c', {DEAF_FAMILY!r}], grace_seconds=1, stdout=-1)\n"
        "print(child.stdout.readline(), flush=True)\n"
        "child.wait()"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as owner:
        owner.stdout.readline()
        started = psutil.Process(owner.pid).children(recursive=True)
        owner.kill()
    assert len(started) == 4
    wait_for(lambda: are_gone(started), 30)
