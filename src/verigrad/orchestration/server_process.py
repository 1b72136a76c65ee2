"""The process of a Prefect server. `server.py` starts it with the number of a listening socket, and its kind."""

import socket
import sys

import uvicorn
from prefect.server.api.server import create_app
from starlette.datastructures import Headers
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from verigrad.util.garbage import collect_garbage_less_often

# A page can point its own name at 127.0.0.1, and would then count as the server's own. Any port goes, for tunnels.
_OWN_HOSTS = ["127.0.0.1", "localhost", "[::1]"]


class SameOriginMiddleware:
    """Refuse what a browser sends for another site's page. CORS only hides the answer, and ignores WebSockets."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and _is_from_foreign_page(Headers(scope=scope)):
            app = PlainTextResponse("This server takes no requests from other sites' pages.", status_code=403)
        elif scope["type"] == "websocket" and _is_from_foreign_page(Headers(scope=scope)):
            app = WebSocketClose()
        await app(scope, receive, send)


def _is_from_foreign_page(headers: Headers) -> bool:
    if "origin" in headers:
        return headers["origin"] != f"http://{headers['host']}"
    # An image, a script or a frame is fetched with no Origin. So is a link to the UI, which may be followed.
    return headers.get("sec-fetch-site") in ("cross-site", "same-site") and headers.get("sec-fetch-dest") != "document"


def main() -> None:
    collect_garbage_less_often()
    descriptor, kind = sys.argv[1:]
    # A temporary server has no UI and no scheduler.
    app = create_app(ephemeral=kind == "temporary")
    local_only = TrustedHostMiddleware(SameOriginMiddleware(app), _OWN_HOSTS)
    server = uvicorn.Server(uvicorn.Config(local_only, log_level="error", timeout_graceful_shutdown=3))
    server.run([socket.socket(fileno=int(descriptor))])


if __name__ == "__main__":
    main()
