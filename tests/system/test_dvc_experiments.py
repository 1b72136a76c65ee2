"""DVC's own commands, on an experiment that Prefect ran."""

import json
import os
import shutil
import signal
import subprocess

import pytest
from served import BIN
from tiny import command, files_of, make_model
from workspaces import ACTIVATED, EXPERIMENT, WEIGHTS, dvc, git, make_workspace, stages_run_by_repro, write_tiny

import verigrad

MODEL = "data/inputs/model"


@pytest.fixture(scope="module")
def committed(tmp_path_factory, model_folder):
    root = make_workspace(tmp_path_factory.mktemp("dvc") / "my workspace", MODEL)
    shutil.copytree(model_folder, root / MODEL)
    dvc(root, "add", MODEL)
    dvc(root, "remote", "add", "--default", "storage", root.parent / "remote")
    result = command("run", "tiny", cwd=root)
    assert result.returncode == 0, result.stderr
    git(root, "add", "--all")
    git(root, "commit", "--message", "Run it")
    return root


@pytest.fixture
def root(committed, tmp_path):
    return shutil.copytree(committed, tmp_path / "my copy")


@pytest.mark.slow
def test_a_fresh_clone_pulls_the_same_run_and_can_extend_it(committed, tmp_path):
    assert not [name for name in git(committed, "ls-files").splitlines() if name.endswith((".parquet", "tensors"))]
    dvc(committed, "push")
    git(tmp_path, "clone", committed, "clone")
    dvc(clone := tmp_path / "clone", "pull")
    for part in (EXPERIMENT, EXPERIMENT / "timings"):
        assert files_of(clone / part) == files_of(committed / part) != {}
    assert stages_run_by_repro(clone) == []
    assert git(clone, "status", "--porcelain") == ""

    write_tiny(clone, MODEL, rounds=4)
    log = command("repro", cwd=clone, program="dvc", env=os.environ | ACTIVATED).stderr
    assert "Resuming after round 2 of 4" in log
    unbroken = verigrad.run("tiny", out=tmp_path / "unbroken", workspace=clone, prefect=False)
    assert files_of(clone / EXPERIMENT) == files_of(unbroken.folder)


@pytest.mark.parametrize(
    ("changes", "stages"),
    [
        ({"schedule": {"interval": "1d"}}, ["plan"]),
        ({"training": {"learning_rate": 0.02}}, ["plan", "train", "evaluate", "report"]),
        ({"evaluation": {"k": 3}}, ["plan", "baseline", "evaluate", "report"]),
    ],
    ids=["schedule", "learning rate", "scoring"],
)
@pytest.mark.slow
def test_repro_reruns_only_what_a_change_touches(root, changes, stages):
    write_tiny(root, MODEL, **changes)
    assert stages_run_by_repro(root) == stages
    assert stages_run_by_repro(root) == []


@pytest.mark.slow
def test_a_mistake_in_the_pipeline_costs_the_run_nothing(root):
    write_tiny(root, MODEL, training={"learning_rat": 0.02})
    before = files_of(root / EXPERIMENT)
    result = command("repro", cwd=root, program="dvc", env=os.environ | ACTIVATED)
    assert "Did you mean 'learning_rate'?" in result.stderr
    assert files_of(root / EXPERIMENT) == before


@pytest.mark.slow
def test_experiments_show_metrics_and_plots(root):
    before = (root / EXPERIMENT / WEIGHTS).read_bytes()
    settings = ("-S", "pipelines.yaml:pipelines.tiny.rounds=3", "-S", "pipelines.yaml:++pipelines.tiny.lora.rank=4")
    dvc(root, "exp", "run", "--name", "smaller", *settings)
    assert len((root / EXPERIMENT / WEIGHTS).read_bytes()) < len(before)

    commit = json.loads(dvc(root, "exp", "show", "--json"))[1]
    (experiment,) = commit["experiments"]
    figures = [each["data"]["metrics"]["reports/experiment/metrics.json"] for each in (commit, *experiment["revs"])]
    assert (experiment["name"], [each["data"]["rounds_done"] for each in figures]) == ("smaller", [2, 3])
    changed = json.loads(dvc(root, "metrics", "diff", "--json"))["reports/experiment/metrics.json"]
    assert changed["rounds_done"] == {"old": 2, "new": 3, "diff": 1}

    plots = json.loads(dvc(root, "plots", "diff", "--json", "--split"))
    assert not plots.get("errors")
    assert plots["data"].keys() == {"Validation", "Accuracy", "Reward", "Signal", "Entropy", "Length"}
    points = plots["data"]["Length"][0]["anchor_definitions"]["<DVC_METRIC_DATA>"]
    assert sorted(point["rev"] for point in points) == ["HEAD"] * 2 + ["workspace"] * 3

    git(root, "checkout", ".")
    dvc(root, "checkout")
    assert (root / EXPERIMENT / WEIGHTS).read_bytes() == before
    assert stages_run_by_repro(root) == []


@pytest.mark.slow
def test_dvc_resumes_after_a_kill(root, tmp_path):
    """By `dvc exp run`, which is `dvc repro` after a forced checkout."""
    write_tiny(root, MODEL, rounds=8, training={"learning_rate": 0.02})
    options = {"cwd": root, "env": os.environ | ACTIVATED, "text": True}
    with subprocess.Popen([BIN / "dvc", "repro"], stderr=subprocess.PIPE, start_new_session=True, **options) as run:
        assert any("Round 3/8" in line for line in run.stderr)
        os.killpg(run.pid, signal.SIGKILL)
    resumed = subprocess.run([BIN / "dvc", "exp", "run"], capture_output=True, **options)
    assert resumed.returncode == 0, resumed.stderr
    assert "Resuming after round" in resumed.stderr
    unbroken = verigrad.run("tiny", out=tmp_path / "unbroken", workspace=root, prefect=False)
    assert files_of(root / EXPERIMENT) == files_of(unbroken.folder)


@pytest.mark.slow
def test_repro_notices_a_changed_input(root):
    make_model(initializer_range=0.3).save_pretrained(root / MODEL)
    dvc(root, "repro", "plan")
    assert json.loads(dvc(root, "status", "--json")).keys() == {"baseline", "train", "evaluate", "report"}
