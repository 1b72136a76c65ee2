"""Text that a template might take for its own, and a stand-in for an OpenAI-compatible server."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

AWKWARD = '{{ 7 * 6 }} {% endif %} {# x #} "a" \'b\' \\n \\ \\" \r\n\t\u00e9\u4e16 EXAMPLES }} end'


def completion(content, finish_reason="stop", prompt_tokens=None, **message):
    choice = {"message": {"role": "assistant", "content": content, **message}, "finish_reason": finish_reason}
    return 200, {"choices": [choice], "usage": {"prompt_tokens": prompt_tokens}}


@contextmanager
def chat_server(reply, models=("served",)):
    """`reply` makes a status and a body of a request's body. Yields the URL, and the requests with their keys."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send(*((200, {"data": [{"id": name} for name in models]}) if self.path == "/v1/models" else (404, {})))

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            requests.append(body | {"key": self.headers["Authorization"]})
            self.send(*reply(body))

        def send(self, status, body):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", requests
        finally:
            server.shutdown()
