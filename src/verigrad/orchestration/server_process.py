"""The process of a Prefect server. `server.py` starts it with the number of a listening socket, and its kind.

It ends when its standard input closes, so it cannot outlive its owner, even one that is killed outright.
"""

import socket
import sys
import threading

import uvicorn
from prefect.server.api.server import create_app


def main() -> None:
    descriptor, kind = sys.argv[1:]
    # A temporary server has no UI and no scheduler.
    app = create_app(ephemeral=kind == "temporary")
    server = uvicorn.Server(uvicorn.Config(app, log_level="error", timeout_graceful_shutdown=3))

    def stop_with_the_owner() -> None:
        sys.stdin.read()
        server.should_exit = True

    threading.Thread(target=stop_with_the_owner, daemon=True).start()
    server.run([socket.socket(fileno=int(descriptor))])


if __name__ == "__main__":
    main()
