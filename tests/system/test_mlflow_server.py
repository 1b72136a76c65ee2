"""A real MLflow server gets every round once, though both it and the run are killed on the way."""

import os
import socket
from contextlib import contextmanager, suppress

import httpx
import pytest
from served import background, wait_for
from tiny import ROOT, tiny_settings, write_pipelines
from trackers import assert_has_each_step_once, from_mlflow
from vllm_servers import are_gone

import verigrad

pytestmark = pytest.mark.slow

MLFLOW = ROOT / ".venv-mlflow/bin/mlflow"
REWARD = """
import os, time

def has_an_e(completions, trainer_state, log_metric, **kwargs):
    while os.path.exists(f"../hold-{trainer_state.global_step}"):
        time.sleep(0.2)
    log_metric("../<b>50%</b>", trainer_state.global_step)
    return [float("e" in text) for text in completions]
"""
ROUNDS = 12


@pytest.fixture(autouse=True)
def _needs_the_server():
    if not MLFLOW.exists():
        assert not os.environ.get("CI"), "CI should have installed MLflow's server"
        pytest.skip("MLflow's server is not installed. `make mlflow` installs it.")


def kill(process):
    family = [process, *process.children(recursive=True)]
    for each in family:
        each.kill()
    process.wait()
    wait_for(lambda: are_gone(family), 60)


@contextmanager
def mlflow_server(folder, port):
    options = [
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
        "--workers",
        "1",
        "--backend-store-uri",
        "sqlite:///served.db",
    ]
    quiet = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with background(MLFLOW, "server", *options, cwd=folder, log=folder / "server.log", **quiet) as process:

        def is_up():
            assert process.poll() is None, (folder / "server.log").read_text()
            with suppress(httpx.TransportError):
                return httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success

        wait_for(is_up)
        yield process


def test_a_server_has_every_round_once_after_a_kill_of_the_run_and_one_of_its_own(tmp_path, model_folder):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (root := tmp_path / "workspace").mkdir()
    (root / "r.py").write_text(REWARD)
    uri, log = f"http://127.0.0.1:{port}", tmp_path / "run.log"
    changes = {
        "reward": {"verifiers": {"name": "r.py:has_an_e", "pass_mark": 1}, "timeout": 3600},
        "plateau": {"enabled": False},
        "training": {"max_rounds_without_signal": 999},
        "tracking": [{"name": "mlflow", "uri": uri}],
    }
    write_pipelines(root, tiny=tiny_settings(model_folder, rounds=ROUNDS, **changes))
    for number in (3, 6, 9):
        (tmp_path / f"hold-{number}").touch()

    def training():
        return background("verigrad", "run", "tiny", "--no-prefect", cwd=root, log=log)

    def wait_for_rounds(process, count):
        def has_them():
            assert process.poll() is None, log.read_text()
            return [len(run.curves.get("samples", ())) for run in from_mlflow(root, uri=uri)] == [count]

        wait_for(has_them)

    with mlflow_server(tmp_path, port) as server:
        with training() as process:
            wait_for_rounds(process, 3)
            process.kill()
        (tmp_path / "hold-3").unlink()
        with training() as process:
            wait_for_rounds(process, 6)
            kill(server)
            (tmp_path / "hold-6").unlink()
            wait_for(lambda: "did not take" in log.read_text() and "Round 9/" in log.read_text())
            with mlflow_server(tmp_path, port):
                wait_for_rounds(process, 9)
                (tmp_path / "hold-9").unlink()
                assert process.wait(120) == 0, log.read_text()
                (found,) = from_mlflow(root, uri=uri)

    run = verigrad.Run(root / "data/runs/tiny")
    assert_has_each_step_once(found, run, "loss", "mean_reward", "rewards/has_an_e", "validation_accuracy")
    assert [points for name, points in found.curves.items() if "50" in name] == [[(n + 1, n) for n in range(ROUNDS)]]
    assert found.holdout["holdout/final"] == pytest.approx(run.summary["final"]["accuracy"])
    assert (found.name, found.settings["rounds"], found.settings["status"]) == ("tiny", "12", "FINISHED")
    assert log.read_text().count("did not take") == 1
