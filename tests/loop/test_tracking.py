"""The key `tracking` is no part of what a run is, and a tracker that fails costs the run nothing."""

import json
import logging
import shutil
import socket
import time
from pathlib import Path

import pytest
from environments import control_settings
from later_defaults import changed_defaults
from runs import in_round
from served import wait_for
from tiny import BY_LENGTH, assert_refused, files_of, tiny_settings, write_pipelines
from trackers import HOME, assert_has_each_step_once, from_mlflow, from_tensorboard

import verigrad
from verigrad.config.text_settings import Training
from verigrad.experiments.launch import Launch
from verigrad.experiments.plans import read_plan
from verigrad.experiments.workspace import Workspace
from verigrad.report.trackers.messages import Closing, Step, TrackedRun
from verigrad.store.run_folder import RunFolder

pytestmark = pytest.mark.usefixtures("without_plots")
PASSWORD = "pl4nted-Passw0rd"


@pytest.fixture(autouse=True)
def root(tmp_path, model_folder, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("verigrad.api.show_log", lambda: None)
    monkeypatch.setenv("WANDB_MODE", "offline")
    write_pipelines(tmp_path, text=tiny_settings(model_folder, rounds=2, **BY_LENGTH), control=control_settings())
    return tmp_path


def run(name="text", **overrides):
    return verigrad.run(name, overrides, prefect=False)


def warnings_of(caplog):
    return [record.getMessage() for record in caplog.records if "did not take" in record.getMessage()]


@pytest.mark.parametrize("kind", ["text", "control"])
def test_a_tracker_that_is_added_later_gets_the_earlier_rounds_and_changes_no_result(root, kind):
    before = files_of(run(kind, rounds=2).folder)
    after = files_of(run(kind, rounds=2, tracking="tensorboard").folder)
    assert [name for name in after if after[name] != before.get(name)] == ["config.json"]
    extended = run(kind, rounds=3, tracking="tensorboard")
    (found,) = from_tensorboard(root)
    assert_has_each_step_once(found, extended, "loss", "samples")
    assert (found.name, found.settings["rounds"]) == (kind, 3)
    assert {"holdout/baseline", "holdout/final", "holdout/gain"} <= found.holdout.keys()


def test_rounds_that_are_trained_anew_are_another_run_of_the_tracker(root):
    folder = run(tracking="tensorboard").folder
    for part in ("rounds", "adapter", "best", ".work/mirror"):
        shutil.rmtree(folder / part)
    (folder / "training.json").unlink()
    run(tracking="tensorboard", rounds=1)
    assert sorted(len(found.curves["samples"]) for found in from_tensorboard(root)) == [1, 2]


def test_a_run_that_keeps_an_old_default_does_not_keep_its_old_trackers(root):
    folder = RunFolder(run().folder)
    Launch(Workspace(root), "text", ["tracking=wandb"]).plan.write(folder)
    assert [tracker.name for tracker in read_plan(folder).config.tracking] == ["wandb"]
    with changed_defaults({(Training, "adam_beta1"): 0.5}):
        plan = Launch(Workspace(root), "text").plan
    assert (plan.config.training.adam_beta1, plan.config.tracking) == (0.9, [])


def test_a_tracker_that_fails_is_warned_of_once_and_catches_up_during_the_run(root, caplog, monkeypatch):
    def mend():
        wait_for(lambda: warnings_of(caplog), 60)
        (HOME / "tensorboard").unlink()
        wait_for(lambda: [found for found in from_tensorboard(root) if "samples" in found.curves], 60)

    HOME.mkdir(parents=True)
    (HOME / "tensorboard").write_text("a file, where its folder should be")
    monkeypatch.setattr("verigrad.report.trackers.delivery._FIRST_PAUSE", 0.1)
    monkeypatch.setattr("verigrad.loop.job.with_progress", in_round(2, mend))
    finished = run(tracking="tensorboard")
    assert [message.split()[0] for message in warnings_of(caplog)] == ["TensorBoard"]
    assert_has_each_step_once(*from_tensorboard(root), finished, "samples")


def test_a_server_that_never_answers_holds_up_no_round_and_the_end_only_briefly(caplog, monkeypatch):
    monkeypatch.setattr("verigrad.loop.tracking._LAST_SECONDS", 0.5)
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(60)
        accepted = []
        monkeypatch.setattr("verigrad.loop.job.with_progress", in_round(2, lambda: accepted.extend(server.accept())))
        finished = run(tracking={"name": "mlflow", "uri": f"http://127.0.0.1:{server.getsockname()[1]}"})
        with accepted[0] as connection:
            # Its client's process is gone, which ends the connection.
            connection.settimeout(10)
            assert b"".join(iter(lambda: connection.recv(4096), b"")).startswith(b"GET /api/")
    assert finished.summary["status"] == "completed"
    assert time.time() - finished.report.stat().st_mtime < 10
    assert len(warnings_of(caplog)) == 1


@pytest.mark.slow
def test_a_server_that_is_down_is_named_without_its_password_and_another_gets_the_run_later(root, caplog, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:{PASSWORD}@127.0.0.1:{closed.getsockname()[1]}")
        with caplog.at_level(logging.INFO, "verigrad"):
            finished = run(tracking="mlflow")
    (warning,) = warnings_of(caplog)
    assert "127.0.0.1" in warning
    assert PASSWORD not in caplog.text
    assert not any(PASSWORD.encode() in path.read_bytes() for path in root.rglob("*") if path.is_file())

    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "nightly")
    run(tracking="mlflow")
    run(tracking={"name": "mlflow", "run_name": "longer"}, rounds=3)
    (found,) = from_mlflow(root, "nightly")
    assert_has_each_step_once(found, finished, "loss")
    assert (found.name, found.settings["rounds"], found.settings["status"]) == ("longer", "3", "FINISHED")


@pytest.mark.slow
def test_mlflow_shows_a_setting_that_changed_back_and_fetches_no_history_to_go_on(root, monkeypatch):
    from verigrad.report.trackers.mlflow_client import Mlflow

    def send(timeout, *steps):
        client = Mlflow(TrackedRun("mlflow", "id", "name", None, f"sqlite:///{HOME}/mlflow.db", {"timeout": timeout}))
        client.log([Step(number, time.time(), figures) for number, figures in enumerate(steps)])
        client.close(Closing("completed", None))

    HOME.mkdir(parents=True)
    with monkeypatch.context() as patched:
        patched.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
        patched.delattr("mlflow.MlflowClient.get_metric_history")
        # As after a kill between two parts of a batch.
        send(2, {"a": 1, "b": 2}, {"a": 3})
        send(3, {"a": 1, "b": 2}, {"a": 3, "b": 4})
        send(2, {"a": 1, "b": 2}, {"a": 3, "b": 4})
    (found,) = from_mlflow(root)
    assert found.curves == {"a": [(0, 1), (1, 3)], "b": [(0, 2), (1, 4)]}
    assert found.settings["timeout"] == "2"


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ("comet", "'mlflow', 'tensorboard' or 'wandb'"),
        (["wandb", {"name": "wandb", "project": "b"}], "listed twice"),
        ({"name": "tensorboard", "uri": "x"}, "tensorboard takes no uri"),
        ({"name": "mlflow", "uri": f"postgresql://me:{PASSWORD}@127.0.0.1/db"}, "Put that URI in MLFLOW_TRACKING_URI"),
        ({"name": "tensorboard", "folder": "data/runs/text/logs"}, "which DVC tracks"),
        ({"name": "mlflow", "uri": "sqlite:///data/inputs/mlflow.db"}, "which DVC tracks"),
    ],
)
def test_a_bad_tracker_is_refused_before_anything_is_written(cli, root, model_folder, value, words):
    write_pipelines(root, text=tiny_settings(model_folder) | {"tracking": value})
    result = cli("run", "text", "--no-prefect")
    assert_refused(result, "tracking", words)
    assert PASSWORD not in result.stderr
    assert not Path("data").exists()


def test_a_missing_client_is_refused_with_the_extra_that_has_it(cli, monkeypatch):
    monkeypatch.setattr("verigrad.loop.tracking.find_spec", lambda name: None)
    result = cli("run", "control", "--no-prefect", "--set", f"tracking={json.dumps(['wandb'])}")
    assert_refused(result, "Weights & Biases", "verigrad[wandb]")
    assert not Path("data").exists()
