"""What each release stored opens whole, and goes on, under today's code. store_runs.py writes the workspaces."""

import json
import logging
import shutil
from importlib import import_module
from pathlib import Path

import pytest
from peft import AutoPeftModelForCausalLM
from reporting import write_report
from store_runs import STORED, defaults
from tiny import files_of

import verigrad
from verigrad.experiments.workspace import Workspace
from verigrad.loop.identity import FORMER_DEFAULTS
from verigrad.problems.family import task_id
from verigrad.problems.task_source import split_of
from verigrad.store.parquet import read_table
from verigrad.store.run_folder import ROUND_TABLES, RunFolder

each_kind = pytest.mark.parametrize("kind", ["text", "control"])


@pytest.fixture(autouse=True, params=sorted(path.name for path in STORED.iterdir() if path.is_dir()))
def workspace(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / request.param, tmp_path / "workspace"))
    return Workspace(Path())


@each_kind
def test_a_stored_run_opens_whole(cli, kind):
    run = verigrad.Run(f"runs/{kind}")
    assert (run.summary["status"], run.summary["kind"], run.summary["rounds"]) == ("completed", kind, 2)
    for name in (*ROUND_TABLES, "timings"):
        assert 2 in run.table(name)["round"].to_pylist()
    for part, name in {"splits": "split", "holdout": "evaluation", "benchmarks": "evaluation"}.items():
        assert [read_table(path, name) for path in (run.folder / part).iterdir()]
    write_report(RunFolder(run.folder))
    assert "<html" in run.report.read_text()
    for arguments in (["inspect"], ["evaluate"], ["replay", "--round", 2, "--stage", "plateau"]):
        result = cli(arguments[0], run.folder, *arguments[1:])
        assert result.returncode == 0, result.stderr
        assert result.stdout


def test_a_stored_adapter_loads_in_peft():
    model = AutoPeftModelForCausalLM.from_pretrained("runs/text/adapter")
    assert any(weights.any() for name, weights in model.named_parameters() if "lora_B" in name)


@each_kind
@pytest.mark.parametrize("has_checkpoint", [True, False], ids=["in place", "after dvc pull"])
def test_a_stored_run_is_extended_without_redoing_a_round(kind, has_checkpoint, caplog, monkeypatch):
    folder = Path("runs", kind)
    if not has_checkpoint:
        shutil.rmtree(folder / ".work")
    rounds, splits = files_of(folder / "rounds"), {path: read_table(path, "split") for path in folder.glob("splits/*")}
    monkeypatch.setattr("verigrad.api.show_log", lambda: None)
    with caplog.at_level(logging.INFO, "verigrad"):
        run = verigrad.run(kind, {"rounds": 3}, out=folder, prefect=False)
    assert "Resuming after round 2 of 3" in caplog.text
    assert ("Rebuilding" not in caplog.text) == has_checkpoint
    assert (run.summary["status"], run.table("metrics")["round"].to_pylist()) == ("completed", [1, 2, 3])
    assert rounds.items() < files_of(folder / "rounds").items()
    assert all(read_table(path, "split").equals(tasks) for path, tasks in splits.items())


def test_no_default_has_changed():
    """A run's key leaves the defaults out, so nothing else would notice."""
    stored = json.loads(Path("defaults.json").read_text())
    today = {key: FORMER_DEFAULTS.get(key.rpartition(".")[2], value) for key, value in defaults().items()}
    assert {key: value for key, value in today.items() if key in stored} == stored


def test_a_stored_question_stays_in_its_split():
    for name, split in {"examples": "train", "validation": "validation", "holdout": "holdout"}.items():
        for task in read_table(RunFolder(Path("runs/text")).split(name), "split").to_pylist():
            assert (task_id(task["question"]), split_of(task["id"])) == (task["id"], split)


def test_stored_flows_and_tasks_import(workspace):
    with workspace.flows():
        for name in ("train", "compare"):
            assert Path((module := import_module(f"flows.{name}")).__file__).is_relative_to(workspace.root)
            assert getattr(module, name).name == name


@pytest.mark.slow
def test_stored_flows_and_tasks_extend_a_run():
    assert verigrad.run("text", {"rounds": 3}, out="runs/text").summary["rounds"] == 3
