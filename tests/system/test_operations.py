"""Deployments over a longer life: queues, cancels, a server that dies, and a work pool."""

import json
from datetime import datetime

import pytest
from served import background, serving, wait_for
from tiny import BY_LENGTH, files_of, tiny_settings, write_pipelines
from workspaces import EXPERIMENT, make_workspace, stages_run_by_repro

import verigrad

pytestmark = pytest.mark.slow
LONG = {"rounds": 999, "plateau.enabled": False}


@pytest.fixture(scope="module")
def served(tmp_path_factory, model_folder):
    with serving(make_workspace(tmp_path_factory.mktemp("operations") / "my workspace", model_folder)) as served:
        yield served


def start(served, overrides, *options):
    return served.start("tiny", "--param", f"overrides={json.dumps(overrides)}", *options)


def rounds_in(folder):
    return len(list(folder.glob("rounds/metrics/0*")))


def test_runs_of_one_pipeline_wait_their_turn_and_each_has_its_own_folder(served):
    runs = [start(served, ["seed=1"]), start(served, {"seed": 1, "rounds": 1})]
    assert [served.end_of(run) for run in runs] == ["COMPLETED"] * 2
    first, second = sorted((served.call("GET", f"/flow_runs/{run}") for run in runs), key=lambda run: run["start_time"])
    assert datetime.fromisoformat(first["end_time"]) <= datetime.fromisoformat(second["start_time"])
    configs = served.root.glob("data/runs/tiny-*/config.json")
    assert sorted(json.loads(path.read_text())["config"]["rounds"] for path in configs) == [1, 2]


def test_a_bad_override_fails_the_run_and_says_why(served):
    run = start(served, ["sed=1"])
    assert served.end_of(run) == "FAILED"
    assert "Did you mean 'seed'?" in served.state(run)["message"]
    assert "Did you mean 'seed'?" in served.artifacts_of(run)["tiny-summary"]["data"]


def test_a_run_outlives_the_server_and_a_cancel_saves_it(served, tmp_path):
    out = served.root / "data/runs/run"
    run = start(served, LONG, "--param", f"out={out}")
    wait_for(lambda: rounds_in(out))
    (server,) = [each for each in served.process.children() if "server_process.py" in " ".join(each.cmdline())]
    server.kill()
    wait_for(lambda: "is being started again" in served.log.read_text())
    assert served.state(run)["type"] == "RUNNING"
    after_restart = rounds_in(out)
    wait_for(lambda: "tiny-progress" in served.artifacts_of(run))
    wait_for(lambda: int(served.artifacts_of(run)["tiny-progress"]["description"].split()[1]) > after_restart)

    # What the UI's button sends.
    served.call("POST", f"/flow_runs/{run}/set_state", {"state": {"type": "CANCELLING"}})
    assert served.end_of(run) == "CANCELLED"
    summary = json.loads((out / "summary.json").read_text())
    assert (summary["status"], summary["rounds"]) == ("interrupted", rounds_in(out))
    assert "The run was stopped" in served.artifacts_of(run)["tiny-summary"]["data"]

    settings = LONG | {"rounds": 2 * (rounds_in(out) // 2 + 1)}
    ends = [
        verigrad.run("tiny", settings, out=to, workspace=served.root, prefect=False) for to in (out, tmp_path / "b")
    ]
    assert files_of(ends[0].folder) == files_of(ends[1].folder)


def test_a_process_worker_runs_the_same_deployment(served, tmp_path):
    assert served.command("deploy", "--pool", "machines", program="verigrad") == "train/tiny\n"
    # So that only the worker can take the run.
    served.process.suspend()
    try:
        worker = ("prefect", "worker", "start", "--pool", "machines")
        with background(*worker, cwd=tmp_path, log=tmp_path / "worker.log", PREFECT_API_URL=served.api):
            run = served.start("tiny")
            assert served.end_of(run) == "COMPLETED", (tmp_path / "worker.log").read_text()
    finally:
        served.process.resume()
    assert served.call("GET", f"/flow_runs/{run}")["work_pool_name"] == "machines"
    assert "tiny-curves" in served.artifacts_of(run)
    direct = verigrad.run("tiny", out=tmp_path / "direct", workspace=served.root, prefect=False)
    assert files_of(served.root / EXPERIMENT) == files_of(direct.folder)
    assert stages_run_by_repro(served.root) == []


def test_stopping_the_service_saves_its_run_and_pauses_only_what_it_still_serves(served, tmp_path, model_folder):
    root = make_workspace(tmp_path / "other", model_folder)
    write_pipelines(root, long=tiny_settings(model_folder, **BY_LENGTH), moved={"extends": "long"})
    with serving(root, PREFECT_API_URL=served.api) as other:
        # Before the run starts: SQLite refuses a request that reads and then writes while a run keeps writing.
        served.call("POST", "/work_pools/", {"name": "elsewhere", "type": "process"})
        moved = served.call("GET", "/deployments/name/train/moved")
        served.call("PATCH", f"/deployments/{moved['id']}", {"work_pool_name": "elsewhere"})
        other.start("long", "--param", f"overrides={json.dumps(LONG)}", "--param", "out=data/runs/long")
        wait_for(lambda: rounds_in(root / "data/runs/long"))
        family = other.process.children(recursive=True)
        other.process.terminate()
        assert other.process.wait(90) == 0
    assert not [each for each in family if each.is_running() and each.status() != "zombie"]
    assert json.loads((root / "data/runs/long/summary.json").read_text())["status"] == "interrupted"
    assert [served.call("GET", f"/deployments/name/train/{name}")["paused"] for name in ("long", "moved")] == [1, 0]
    assert "Traceback" not in other.log.read_text()
