"""A resume never mixes a stage of tasks/ with its edited self, or two versions of a generator's data."""

import json
import shutil
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import pytest
from store_runs import STORED
from tiny import ROOT, tiny_settings, write_pipelines

from verigrad.experiments.workspace import Workspace
from verigrad.flows import is_scoring
from verigrad.store.parquet import read_table, read_whole_table
from verigrad.store.side_inputs import pin_modules
from verigrad.store.tables import make_table
from verigrad.text.stages import TEXT_STAGES
from verigrad.util.errors import InputError

SMALL = {"evaluation": {"size": 2, "validation_size": 2, "k": 1}}
STAGE = """
from verigrad.text.stages import TEXT_STAGES

def verify(runtime, tasks, rollouts):
    return TEXT_STAGES.verify(runtime, tasks, rollouts{})
"""
GENERATOR = """
def sums(rng):
    number = rng.randrange(10**6)
    return open("wording.txt").read().format(number), str(number + 1)
"""


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_only_an_edit_that_could_change_a_result_counts(tmp_path):
    stages = shutil.copytree(ROOT / "tasks", tmp_path / "tasks") / "stages.py"
    edit(stages, 'name="verify"', 'name="verify", retries=3')
    edit(stages, '"%d samples."', '"Drew %d."')
    edit(stages, "The eight stages", "My stages")
    edit(stages.with_name("finish.py"), "run.write_report()", "run.write_report(); notify()")
    assert pin_modules(tmp_path, ["tasks.stages"]) == {}

    edit(stages, "import pyarrow as pa", "import pyarrow as pa\nfrom tasks import bonus")
    pins = []
    for value in (1, 2):
        stages.with_name("bonus.py").write_text(f"BONUS = {value}")
        pins.append(pin_modules(tmp_path, ["tasks.stages"]))
    assert list(pins[0]) == ["tasks/bonus.py", "tasks/stages.py"]
    assert pins[0] != pins[1]


@pytest.mark.parametrize("release", sorted(path.name for path in STORED.iterdir() if path.is_dir()))
def test_a_releases_own_stages_count_as_unedited(release):
    assert pin_modules(STORED / release, ["tasks.stages"]) == {}


def test_a_resume_under_another_stage_is_refused(run, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    for name in ("flows/train.py", "tasks/__init__.py", "tasks/stages.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "pipelines.yaml").write_text("pipelines: {}")

    def run_with(change, rounds):
        (tmp_path / "tasks/stages.py").write_text(STAGE.format(change))
        with Workspace(tmp_path).flows():
            return run(stages=replace(TEXT_STAGES, verify=import_module("tasks.stages").verify), rounds=rounds, **SMALL)

    run_with("", 1)
    for other in (lambda: run_with(".slice(0)", 2), lambda: run(rounds=2, **SMALL)):
        with pytest.raises(InputError, match=r"trained with another tasks/stages\.py"):
            other()
    assert run_with("", 2).folder.finished_rounds() == 2


def test_a_resume_after_a_generators_data_changed_is_refused(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("sums.py").write_text(GENERATOR)
    Path("wording.txt").write_text("What follows {}?")
    settings = {"tasks": {"sources": ["sums.py:sums"]}, **SMALL}
    run(rounds=1, **settings)
    Path("wording.txt").write_text("What is {} + 1?")
    with pytest.raises(InputError, match=r"trained with another wording\.txt"):
        run(rounds=2, **settings)


def test_an_edited_stage_applies_to_training_validation_and_the_holdout(run):
    scoring = set()

    def verify(runtime, tasks, rollouts):
        scoring.add(is_scoring(runtime))
        rows = TEXT_STAGES.verify(runtime, tasks, rollouts).to_pylist()
        return make_table("verdicts", [row | {"feedback": "Edited."} for row in rows])

    folder = run(stages=replace(TEXT_STAGES, verify=verify), rounds=1, **SMALL).folder
    tables = [read_whole_table(folder, name) for name in ("verdicts", "evaluation")]
    tables += [read_table(path, "evaluation") for path in (folder.baseline, folder.trained)]
    assert [set(table["feedback"].to_pylist()) for table in tables] == [{"Edited."}] * 4
    assert scoring == {True, False}


def test_a_stage_that_leaves_out_a_scored_task_is_refused(run):
    stages = replace(TEXT_STAGES, roll_out=lambda runtime, tasks: TEXT_STAGES.roll_out(runtime, tasks[1:]))
    with pytest.raises(InputError, match="left out tasks that were being scored"):
        run(stages=stages, **SMALL)


def test_check_and_evaluate_use_a_workspaces_edited_stage(cli, model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_pipelines(tmp_path, tiny=tiny_settings(model_folder, **SMALL))
    for name in ("flows", "tasks"):
        shutil.copytree(ROOT / name, name)
    assert json.loads(cli("evaluate", model_folder).stdout)["accuracy"] == 0
    all_right = "verdicts.set_column(5, 'correct', pa.array([True] * len(verdicts)))"
    edit(tmp_path / "tasks" / "stages.py", "return verdicts", f"return {all_right}")
    assert json.loads(cli("evaluate", model_folder).stdout)["accuracy"] == 1
    assert "100% of answers are right" in cli("check", "tiny").stdout
