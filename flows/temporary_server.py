"""The process of a temporary Prefect server. `server.py` starts it with the number of a listening socket.

It ends when its standard input closes, so it cannot outlive the run, even one that is killed outright.
"""

import socket
import sys
import threading

import uvicorn
from prefect.server.api.server import create_app


def main() -> None:
    server = uvicorn.Server(uvicorn.Config(create_app(ephemeral=True), log_level="error", timeout_graceful_shutdown=3))

    def stop_with_the_run() -> None:
        sys.stdin.read()
        server.should_exit = True

    threading.Thread(target=stop_with_the_run, daemon=True).start()
    server.run([socket.socket(fileno=int(sys.argv[1]))])


if __name__ == "__main__":
    main()
