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
from contextlib import chdir, closing
from pathlib import Path

import psutil
import pytest
from environments import control_settings
from safetensors.torch import load
from tiny import assert_refused, command, files_of, write_pipelines
from workspaces import EXPERIMENT, WEIGHTS, dvc, make_workspace, stages_run_by_repro, write_tiny

import verigrad
from verigrad.experiments.dvc_record import record_in_dvc
from verigrad.experiments.workspace import Workspace


def prefect_states(table):
    with closing(sqlite3.connect(Path(os.environ["PREFECT_HOME"]) / "prefect.db")) as database:
        return database.execute(f"select name, state_type from {table} order by created").fetchall()


def prefect_servers():
    found = psutil.process_iter(["cmdline", "environ"])
    servers = [process for process in found if "server_process.py" in " ".join(process.info["cmdline"] or [])]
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
    once = {"write report": 1, "record in DVC": 1}
    # Each evaluation rolls out and verifies too. No answer is right, so two reprompts are tried, each with a control.
    assert counts == dict.fromkeys(each_round, 2) | {"evaluate": 4, "roll out": 10, "verify": 10} | once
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
    verigrad.run("tiny", {"seed": 0}, workspace=root, prefect=False)
    shutil.rmtree(root / "data/runs/tiny")
    dvc(root, "checkout", "data/runs/tiny.dvc")
    assert (root / "data/runs/tiny" / WEIGHTS).read_bytes() == (root / EXPERIMENT / WEIGHTS).read_bytes()
    assert not (root / "data/runs/tiny/.work").exists()


def test_the_flow_dvc_and_no_prefect_give_the_same_bytes(flow_run, tmp_path, model_folder, cli):
    root = make_workspace(tmp_path / "by dvc", model_folder)
    assert stages_run_by_repro(root) == ["plan", "tasks", "baseline", "train", "evaluate", "report"]
    with chdir(root):
        assert cli("run", "tiny", "--no-prefect", "--out", tmp_path / "direct").returncode == 0
    by_flow = files_of(flow_run[0] / EXPERIMENT)
    assert by_flow == files_of(root / EXPERIMENT) == files_of(tmp_path / "direct")
    assert any(weights.any() for name, weights in load(by_flow[str(WEIGHTS)]).items() if "lora_B" in name)
    assert files_of(flow_run[0] / "reports") == files_of(root / "reports") != {}


@pytest.mark.slow
def test_a_control_pipeline_gives_the_same_bytes_by_the_flow_and_by_dvc(flow_run, tmp_path):
    by_flow, by_dvc = (shutil.copytree(flow_run[0], tmp_path / name, symlinks=True) for name in ("flow", "dvc"))
    for root in (by_flow, by_dvc):
        write_pipelines(root, cart=control_settings(environment={"name": "CartPole-v1"}))
    result = command("run", "cart", cwd=by_flow)
    assert result.returncode == 0, result.stderr
    assert stages_run_by_repro(by_flow) == []
    assert stages_run_by_repro(by_dvc) == ["plan", "tasks", "baseline", "train", "evaluate", "report"]
    for part in ("data/experiments/cart", "reports"):
        assert files_of(by_flow / part) == files_of(by_dvc / part) != {}
    assert "worst_attacked" in dvc(by_dvc, "metrics", "show")
    dvc(by_dvc, "plots", "show")


def test_an_edit_during_a_run_is_not_recorded_against_its_results(flow_run, tmp_path, model_folder):
    root = shutil.copytree(flow_run[0], tmp_path / "copy", symlinks=True)
    workspace, lock = Workspace(root), (root / "dvc.lock").read_text()
    write_tiny(root, model_folder, seed=7)
    assert not record_in_dvc(workspace, root / EXPERIMENT)
    assert (root / "dvc.lock").read_text() == lock


@pytest.mark.slow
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


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM], ids=str)
def test_a_stopped_run_keeps_its_rounds_and_leaves_no_server(flow_run, tmp_path, stop):
    status, last_words, summary = stop_a_run(flow_run[0], tmp_path, stop)
    assert last_words.splitlines()[-1] == "Error: Interrupted. The same command resumes after the last finished round."
    assert "Traceback" not in last_words
    assert (status, summary["status"], summary["rounds"] >= 1) == (1, "interrupted", True)


@pytest.mark.slow
def test_a_run_that_is_killed_outright_leaves_no_server(flow_run, tmp_path):
    status, _, summary = stop_a_run(flow_run[0], tmp_path, signal.SIGKILL)
    assert (status, summary["status"]) == (-signal.SIGKILL, "running")


@pytest.mark.slow
def test_a_notebook_can_run_flows_again_and_again_inside_its_event_loop(flow_run, tmp_path):
    (tmp_path / "tasks.py").write_text("MINE = True")
    cell = f"""
import asyncio, os, sys, tasks, verigrad

async def cell():
    for rounds in (1, 2):
        run = verigrad.run("tiny", {{"rounds": rounds}}, out="run", workspace={str(flow_run[0])!r})
        print(run.summary["rounds"], sys.modules["tasks"].MINE, os.getcwd())

asyncio.run(cell())
"""
    result = command("-c", cell, cwd=tmp_path, program="python")
    assert result.stdout.splitlines() == [f"1 True {tmp_path}", f"2 True {tmp_path}"], result.stderr
    assert files_of(tmp_path / "run/adapter") == files_of(flow_run[0] / EXPERIMENT / "adapter")
    assert prefect_states("flow_run")[-2:] == [("tiny", "COMPLETED")] * 2
