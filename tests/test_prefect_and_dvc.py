"""Runs through a real Prefect server and real DVC, in a workspace of their own."""

import json
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

import psutil
import pytest
from tiny import ROOT, assert_refused, command, tiny_settings

from verigrad.store.dvc_record import record_in_dvc
from verigrad.workspace import Workspace

EXPERIMENT = Path("data/experiments/tiny")
WEIGHTS = Path("adapter/adapter_model.safetensors")


def write_pipelines(root, model_folder, **changes):
    # A random model never passes a verifier, so its gradient comes from the punishment for length.
    algorithm = {"overlong_punishment": True, "overlong_cache": 6}
    settings = tiny_settings(model_folder, rounds=2, algorithm=algorithm, **changes)
    (root / "pipelines.yaml").write_text(json.dumps({"experiment": "tiny", "pipelines": {"tiny": settings}}, indent=2))


def make_workspace(root, model_folder):
    root.mkdir()
    for name in ("dvc.yaml", ".dvcignore", ".gitignore"):
        shutil.copy(ROOT / name, root)
    (root / ".venv").mkdir()
    (root / ".venv" / "bin").symlink_to(Path(sys.executable).parent)
    (root / ".venv" / "pyvenv.cfg").symlink_to(Path(sys.prefix) / "pyvenv.cfg")
    write_pipelines(root, model_folder)
    subprocess.run(["git", "init", "--quiet"], cwd=root, check=True)
    dvc(root, "init")
    return root


def dvc(root, *arguments):
    result = command(*arguments, cwd=root, program="dvc")
    assert result.returncode == 0, result.stderr
    return result.stdout


def stages_run_by_repro(root):
    lines = dvc(root, "repro").splitlines()
    return [line.split("'")[1] for line in lines if line.startswith("Running stage")]


def prefect_states(table):
    with closing(sqlite3.connect(Path(os.environ["PREFECT_HOME"]) / "prefect.db")) as database:
        return database.execute(f"select name, state_type from {table} order by created").fetchall()


def prefect_servers():
    found = psutil.process_iter(["cmdline", "environ"])
    servers = [process for process in found if "temporary_server.py" in " ".join(process.info["cmdline"] or [])]
    return [process for process in servers if process.info["environ"].get("PREFECT_HOME") == os.environ["PREFECT_HOME"]]


@pytest.fixture(scope="module")
def flow_run(tmp_path_factory, model_folder):
    root = make_workspace(tmp_path_factory.mktemp("flow") / "my workspace", model_folder)
    result = command("run", "tiny", cwd=root)
    assert result.returncode == 0, result.stderr
    return root, result, prefect_states("flow_run"), prefect_states("task_run")


def test_the_flow_runs_each_stage_as_a_task_on_a_temporary_server(flow_run):
    _, result, flows, tasks = flow_run
    assert flows[-1] == ("tiny", "COMPLETED")
    assert {state for _, state in tasks} == {"COMPLETED"}
    each_round = ("generate tasks", "roll out", "verify", "filter", "train", "update EMA", "check plateau")
    counts = Counter(name.rpartition("-")[0] for name, _ in tasks)
    assert counts == {**dict.fromkeys(each_round, 2), "evaluate": 4, "write report": 1, "record in DVC": 1}
    assert not prefect_servers()
    assert "Error" not in result.stderr


def test_results_go_to_standard_output_and_progress_to_standard_error(flow_run):
    _, result, _, _ = flow_run
    assert result.stdout.split()[:3] == ["Hold-out", "Before", "After"]
    assert "Round 1/2" in result.stderr
    assert " left\n" in result.stderr


def test_dvc_takes_the_flows_run_for_its_own(flow_run):
    assert stages_run_by_repro(flow_run[0]) == []


def test_a_run_with_overrides_gets_a_dvc_file_that_restores_it(flow_run):
    root = flow_run[0]
    assert command("run", "tiny", "--no-prefect", "--set", "seed=0", cwd=root).returncode == 0
    shutil.rmtree(root / "data/runs/tiny")
    dvc(root, "checkout", "data/runs/tiny.dvc")
    assert (root / "data/runs/tiny" / WEIGHTS).read_bytes() == (root / EXPERIMENT / WEIGHTS).read_bytes()
    assert not (root / "data/runs/tiny/.work").exists()


def test_dvc_repro_runs_the_same_job_and_reruns_only_what_changed(flow_run, tmp_path, model_folder):
    root = make_workspace(tmp_path / "by dvc", model_folder)
    assert stages_run_by_repro(root) == ["plan", "tasks", "baseline", "train", "evaluate", "report"]
    first = (root / EXPERIMENT / WEIGHTS).read_bytes()
    assert first == (flow_run[0] / EXPERIMENT / WEIGHTS).read_bytes()

    write_pipelines(root, model_folder, training={"learning_rat": 0.02})
    files = sorted((root / EXPERIMENT).rglob("*"))
    assert "Did you mean 'learning_rate'?" in command("repro", cwd=root, program="dvc").stderr
    assert sorted((root / EXPERIMENT).rglob("*")) == files

    write_pipelines(root, model_folder, training={"learning_rate": 0.02})
    assert stages_run_by_repro(root) == ["plan", "train", "evaluate", "report"]
    assert (root / EXPERIMENT / WEIGHTS).read_bytes() != first


def test_an_edit_during_a_run_is_not_recorded_against_its_results(flow_run, tmp_path, model_folder):
    root = shutil.copytree(flow_run[0], tmp_path / "copy", symlinks=True)
    workspace, lock = Workspace(root), (root / "dvc.lock").read_text()
    write_pipelines(root, model_folder, seed=7)
    assert not record_in_dvc(workspace, root / EXPERIMENT)
    assert (root / "dvc.lock").read_text() == lock


def test_bad_input_found_inside_the_flow_still_exits_with_2(flow_run, tmp_path):
    result = command("run", "tiny", "--set", "lora.targets=q_prj", "--out", tmp_path, cwd=flow_run[0])
    assert_refused(result, "Did you mean 'q_proj'?")
    assert prefect_states("flow_run")[-1] == ("tiny", "FAILED")


def test_other_runs_keep_out_of_dvcs_folder(flow_run):
    result = command("run", "tiny", "--set", "seed=1", "--out", EXPERIMENT, cwd=flow_run[0])
    assert_refused(result, "belongs to `dvc repro`")


def stop_a_run(root, out, stop):
    """Signal a long run once it is under way. Gives its exit status, its last words and its summary."""
    long = ["--set", "rounds=999", "--set", "training.max_rounds_without_signal=999", "--set", "plateau.enabled=false"]
    arguments = [Path(sys.executable).with_name("verigrad"), "run", "tiny", *long, "--out", out]
    options = {"cwd": root, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    # A test runner started in the background hands an ignored Ctrl-C down to its children.
    with subprocess.Popen(arguments, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL), **options) as run:
        assert any("Round 2/999" in line for line in run.stderr)
        (server,) = prefect_servers()
        assert {link.laddr.ip for link in server.net_connections()} == {"127.0.0.1"}
        os.killpg(run.pid, stop)
        last_words = run.stderr.read()
    deadline = time.monotonic() + 30
    while prefect_servers() and time.monotonic() < deadline:
        time.sleep(0.2)
    assert not prefect_servers()
    return run.returncode, last_words, json.loads((out / "summary.json").read_text())


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM], ids=["ctrl-c", "kill"])
def test_a_stopped_run_keeps_its_rounds_and_leaves_no_server(flow_run, tmp_path, stop):
    status, last_words, summary = stop_a_run(flow_run[0], tmp_path, stop)
    assert last_words.splitlines()[-1] == "Error: Interrupted. The same command resumes after the last finished round."
    assert "Traceback" not in last_words
    assert (status, summary["status"], summary["rounds"] >= 1) == (1, "interrupted", True)


def test_a_run_that_is_killed_outright_leaves_no_server(flow_run, tmp_path):
    status, _, summary = stop_a_run(flow_run[0], tmp_path, signal.SIGKILL)
    assert (status, summary["status"]) == (-signal.SIGKILL, "running")
