"""Run a server until this process's standard input closes, then end the server and all that it started.

The system closes that pipe when the run ends, however it ends, so not even `kill -9` leaves a server behind.
"""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time

_PATIENCE_SECONDS = 10


def main() -> None:
    server, ended = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL, start_new_session=True), threading.Event()

    def watch_input() -> None:
        os.read(0, 1)
        ended.set()

    threading.Thread(target=watch_input, daemon=True).start()
    signal.signal(signal.SIGTERM, lambda *_: ended.set())
    while server.poll() is None and not ended.wait(0.2):
        pass
    with contextlib.suppress(ProcessLookupError):
        for number in (signal.SIGTERM, signal.SIGKILL):
            os.killpg(server.pid, number)
            deadline = time.monotonic() + _PATIENCE_SECONDS
            while time.monotonic() < deadline:
                time.sleep(0.1)
                server.poll()
                os.killpg(server.pid, 0)


if __name__ == "__main__":
    main()
