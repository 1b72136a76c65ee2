"""The Prefect servers that verigrad starts take nothing from another site's page, and all else as before."""

import contextlib
import json
import os
import socket
import socketserver
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import psutil
import pytest
from served import Served, background, serving, wait_for
from tiny import BY_LENGTH, command, tiny_settings, write_pipelines
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect
from workspaces import make_workspace

pytestmark = pytest.mark.slow
ORIGINS = ["https://example.com", "null", "http://127.0.0.1:1", "http://localhost:1", "http://127.0.0.1", ""]


@pytest.fixture(scope="module")
def served(tmp_path_factory, model_folder):
    with serving(make_workspace(tmp_path_factory.mktemp("pages") / "workspace", model_folder)) as served:
        yield served


@contextlib.contextmanager
def listening(server):
    with server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_address[1]
        server.shutdown()


def assert_refuses_foreign_pages(server):
    port = httpx.URL(server.api).port

    def post(**headers):
        return httpx.post(f"{server.api}/flows/", content=b'{"name": "planted"}', headers=headers).status_code

    def open_websocket(host, origin):
        link = socket.create_connection(("127.0.0.1", port))
        with connect(f"ws://{host}:{port}/api/events/out", sock=link, origin=origin, subprotocols=["prefect"]):
            pass

    for origin in ORIGINS:
        assert post(origin=origin) == post(origin=origin, **{"content-type": "application/json"}) == 403
        with pytest.raises(InvalidStatus, match="403"):
            open_websocket("127.0.0.1", origin)
    for host in ("example.com", "localhost.example.com", "127.0.0.1.example.com"):
        assert post(host=f"{host}:{port}") == post(host=f"{host}:{port}", origin=f"http://{host}:{port}") == 400
        with pytest.raises(InvalidStatus, match=r"40[03]"):
            open_websocket(host, f"http://{host}:{port}")
    assert "planted" not in [flow["name"] for flow in server.call("POST", "/flows/filter")]
    for host in ("127.0.0.1", "localhost", "[::1]"):
        own = {"host": f"{host}:{port}", "origin": f"http://{host}:{port}"}
        assert httpx.get(f"{server.api}/health", headers=own).is_success
        open_websocket(host, own["origin"])


def test_the_server_of_serve_refuses_foreign_origins_and_hosts(served):
    assert_refuses_foreign_pages(served)


def test_a_runs_only_server_is_the_temporary_one_which_refuses_them_too(tmp_path, model_folder):
    write_pipelines(tmp_path, tiny=tiny_settings(model_folder, **BY_LENGTH, rounds=999, plateau={"enabled": False}))
    log = tmp_path / "log"
    with background("verigrad", "run", "tiny", cwd=tmp_path, log=log) as run:
        wait_for(lambda: "Round 1/999" in log.read_text() or run.poll() is not None)
        family = [run, *run.children(recursive=True)]
        links = [link for each in family for link in each.net_connections() if link.status == psutil.CONN_LISTEN]
        (port,) = {link.laddr.port for link in links}
        assert_refuses_foreign_pages(Served(tmp_path, f"http://127.0.0.1:{port}/api", run, log))


@pytest.mark.parametrize("caller", ["a flow", "the command line"])
def test_prefect_starts_no_server_of_its_own(served, tmp_path, caller):
    environment = {name: value for name, value in os.environ.items() if "EPHEMERAL" not in name}
    if caller == "a flow":
        script = "import verigrad.flows, prefect; prefect.flow(lambda: None, name='alone')()"
        result = command("-c", script, cwd=tmp_path, program="python", env=environment)
    else:
        result = command("deployment", "ls", cwd=served.root, program="prefect", env=environment)
    assert result.returncode != 0
    assert "PREFECT_API_URL" in result.stdout + result.stderr


def test_a_page_in_a_browser_can_link_to_the_ui_and_do_nothing_else(served, page):
    class Blank(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()

    ui = served.api.removesuffix("/api")
    with listening(ThreadingHTTPServer(("127.0.0.1", 0), Blank)) as port:
        page.goto(f"http://127.0.0.1:{port}/")
    for script in (
        """api => fetch(`${api}/flows/`, {method: "POST", mode: "no-cors", body: new Blob(['{"name": "planted"}'])})""",
        "api => { document.body.innerHTML = `<iframe src=${api}/health></iframe>` }",
    ):
        with page.expect_response(f"{served.api}/**") as sent:
            page.evaluate(script, served.api)
        assert sent.value.status == 403
    opens = """url => new Promise(done => Object.assign(
        new WebSocket(url, "prefect"), {onopen: () => done(true), onerror: () => done(false)}))"""
    events = f"ws{served.api.removeprefix('http')}/events/out"
    assert not page.evaluate(opens, events)

    page.set_content(f"<a href={ui}/v2/deployments>Deployments</a>")
    page.get_by_role("link").click()
    page.get_by_role("link", name="tiny").first.wait_for()
    assert page.evaluate(opens, events)


def test_the_ui_and_the_command_line_work_through_a_tunnel(served, page):
    def copy(source, target):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)

    class Forward(socketserver.BaseRequestHandler):
        """Passes the bytes on as they are, like `ssh -L`."""

        def handle(self):
            with socket.create_connection(("127.0.0.1", httpx.URL(served.api).port)) as far:
                threading.Thread(target=copy, args=(self.request, far), daemon=True).start()
                copy(far, self.request)

    tunnel = socketserver.ThreadingTCPServer(("127.0.0.1", 0), Forward)
    tunnel.daemon_threads = True
    with listening(tunnel) as port:
        page.goto(f"http://127.0.0.1:{port}/v2/deployments")
        page.get_by_role("link", name="tiny").first.wait_for()
        far_away = Served(served.root, f"http://localhost:{port}/api", served.process, served.log)
        assert "train/tiny" in far_away.command("deployment", "ls")


def test_a_deployment_does_not_run_a_file_outside_the_workspace(served):
    outside = served.root.with_name("outside.py")
    outside.write_text("open(__file__ + '.ran', 'w')\n\ndef reward(completion): return 1\n")
    run = served.start("tiny", "--param", f"overrides={json.dumps({'reward.verifiers': f'{outside}:reward'})}")
    assert served.end_of(run) == "FAILED"
    assert "is not among the workspace's own files" in served.state(run)["message"]
    assert not outside.with_suffix(".py.ran").exists()
