"""What each release stored opens whole, and goes on, under today's code. store_runs.py writes the workspaces."""

import json
import logging
import shutil
from importlib import import_module
from pathlib import Path

import pyarrow as pa
import pytest
from later_defaults import changed_defaults
from peft import AutoPeftModelForCausalLM
from reporting import write_report
from store_runs import STORED
from tiny import files_of

import verigrad
from verigrad.config.text_settings import Training
from verigrad.control.settings import ControlTraining
from verigrad.experiments.launch import Launch
from verigrad.experiments.plans import read_plan, replace_plan, resolve_plan
from verigrad.experiments.workspace import Workspace
from verigrad.problems.family import task_id
from verigrad.problems.task_source import split_of
from verigrad.store import tables
from verigrad.store.parquet import key_of, read_table
from verigrad.store.run_folder import ROUND_TABLES, RunFolder
from verigrad.util.errors import InputError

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


@pytest.mark.parametrize(
    ("kind", "section", "key", "value"),
    [("text", Training, "adam_beta1", 0.5), ("control", ControlTraining, "learning_rate", 0.1)],
)
def test_a_stored_run_is_extended_with_the_defaults_that_it_began_with(kind, section, key, value):
    unchanged = verigrad.run(kind, {"rounds": 3}, out=shutil.copytree(f"runs/{kind}", "copy"), prefect=False)
    with changed_defaults({(section, key): value}):
        run = verigrad.run(kind, {"rounds": 3}, out=f"runs/{kind}", prefect=False)
        assert getattr(Launch(Workspace(Path()), kind).plan.config.training, key) == value
    assert files_of(run.adapter) == files_of(unchanged.adapter)


def test_a_key_that_is_deleted_from_a_stored_runs_pipeline_is_noticed():
    content = json.loads(Path("pipelines.yaml").read_text())
    del content["pipelines"]["text"]["training"]["learning_rate"]
    Path("pipelines.yaml").write_text(json.dumps(content))
    with pytest.raises(InputError, match=r"\(training\.learning_rate was 0\.01, is 0\.0005\)"):
        verigrad.run("text", out="runs/text", prefect=False)


def test_a_stored_runs_rounds_are_known_again_after_dvc_has_planned_another_run(workspace):
    folder = RunFolder(Path("runs/text"))
    key = key_of(read_table(folder.round_table("metrics", 2), "metrics"))
    replace_plan(resolve_plan(workspace.pipelines, "text", ["seed=1"]), folder)
    assert read_plan(folder).key("train") != key
    replace_plan(resolve_plan(workspace.pipelines, "text"), folder)
    assert read_plan(folder).key("train") == key


@each_kind
def test_a_stored_run_keeps_its_splits_keys(kind, workspace):
    launch = Launch(workspace, kind, out=Path("runs", kind))
    for name in ("examples", "validation", "holdout"):
        assert launch.plan.split_key(name) == key_of(read_table(launch.folder.split(name), "split"))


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


@each_kind
def test_a_column_that_is_added_later_leaves_a_stored_run_and_its_checkpoint_usable(kind, caplog, monkeypatch):
    for columns in (tables.COLUMNS, tables.CONTROL_COLUMNS):
        for name in ("metrics", "verdicts"):
            monkeypatch.setitem(columns, name, {"later": pa.float64(), **columns[name]})
    monkeypatch.setitem(tables.NULLABLE, kind, tables.NULLABLE[kind] | {"later"})
    monkeypatch.setattr("verigrad.api.show_log", lambda: None)
    with caplog.at_level(logging.INFO, "verigrad"):
        run = verigrad.run(kind, {"rounds": 3}, out=Path("runs", kind), prefect=False)
    assert "Resuming after round 2 of 3" in caplog.text
    assert "Rebuilding" not in caplog.text
    assert run.table("metrics")["later"].to_pylist() == [None] * 3
