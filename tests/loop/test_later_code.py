"""A run goes on under a later verigrad: another version, edited source, and new keys."""

import json
import shutil
from pathlib import Path

import pytest
from tiny import Killed, counting_rollouts, files_of, make_job, tiny_settings

from verigrad.cli.step import frozen_plan
from verigrad.config.text_settings import Training
from verigrad.experiments.arms import Arms
from verigrad.experiments.plans import find_adapter, make_plan, resume_plan
from verigrad.experiments.workspace import Workspace
from verigrad.loop import code_version
from verigrad.loop.resuming import write_splits
from verigrad.problems import FAMILIES
from verigrad.problems.task_source import TaskSource
from verigrad.store.parquet import read_table, read_whole_table
from verigrad.text.rescore import score_on_split
from verigrad.text.settings import TextPipeline
from verigrad.util.errors import InputError
from verigrad.util.hashing import derive_seed

PHASES = {"a": {"rounds": 1}, "b": {"rounds": 1, "algorithm": {"name": "dapo"}}}


class LaterTraining(Training):
    novelty: int = 3


class LaterPipeline(TextPipeline):
    training: LaterTraining = LaterTraining()
    new_section: LaterTraining = LaterTraining()


@pytest.fixture
def upgrade(monkeypatch):
    """To code that draws other tasks from the same seeds."""

    def upgrade():
        monkeypatch.setattr("verigrad.loop.code_version._hash_of", lambda *parts: "edited")
        monkeypatch.setattr("verigrad.loop.code_version._version_of", lambda package: "99")
        monkeypatch.setattr("verigrad.problems.family.derive_seed", lambda *parts: derive_seed("later", *parts))

    return upgrade


@pytest.fixture
def library(tmp_path, monkeypatch):
    """A copy of the source, which is hashed in its place."""
    copy = shutil.copytree(code_version.PACKAGE, tmp_path / "verigrad", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(code_version, "PACKAGE", copy)
    monkeypatch.setattr(code_version, "_hash_of", code_version._hash_of.__wrapped__)
    return copy


@pytest.fixture
def plan_of(model_folder):
    return lambda kind=TextPipeline, **changes: make_plan("tiny", kind(**tiny_settings(model_folder, **changes)))


@pytest.mark.parametrize(
    ("edited", "changed"),
    [
        ("model/fast/kernels/attention.h", ["training_code"]),
        ("config/schema.py", ["training_code"]),
        ("new_package/new.py", ["training_code"]),
        ("problems/family.py", ["task_code"]),
        ("envs/sources/mix.py", ["task_code"]),
        ("util/terminal.py", []),
    ],
)
def test_an_edit_changes_the_version_of_the_code_that_it_concerns(edited, changed, library):
    before = code_version.describe_code([])
    (library / edited).parent.mkdir(exist_ok=True)
    with (library / edited).open("a") as file:
        file.write("\n")
    assert [part for part, now in code_version.describe_code([]).items() if now != before[part]] == changed


def test_a_folder_that_has_moved_is_not_hashed_as_empty(library):
    (library / "envs").rename(library / "environments")
    with pytest.raises(FileNotFoundError, match="envs: holds no source"):
        code_version.task_code_version()


def test_later_code_extends_a_run_on_its_own_splits_and_scores_it_again(run, upgrade, plan_of, caplog):
    folder = run(rounds=1, prompt={"examples": 1}).folder
    splits, baseline = files_of(folder.path / "splits"), folder.baseline.read_bytes()
    variant, for_dvc = plan_of().variant, [plan_of().concern(step) for step in ("tasks", "holdout", "train")]
    upgrade()
    assert plan_of().variant == variant
    assert not [step for step in ("tasks", "holdout", "train") if plan_of().concern(step) in for_dvc]
    with pytest.raises(InputError, match="dvc repro --force"):
        frozen_plan(folder)

    rolled_out = []
    run(stages=counting_rollouts(rolled_out), rounds=2, prompt={"examples": 1})
    assert rolled_out == [2]
    assert "The code has changed" in caplog.text
    assert "validated on other tasks" not in caplog.text
    assert files_of(folder.path / "splits") == splits
    assert folder.baseline.read_bytes() != baseline
    assert files_of(run("new", rounds=1, prompt={"examples": 1}).folder.path / "splits") != splits


def test_splits_that_were_lost_and_are_drawn_differently_are_warned_of(run, upgrade, caplog):
    shutil.rmtree(run(rounds=1).folder.path / "splits")
    upgrade()
    run(rounds=2)
    assert "validated on other tasks" in caplog.text


def test_later_code_cannot_put_a_question_in_training_and_in_the_holdout(run, monkeypatch, model_folder):
    folder = run(rounds=1).folder
    held = read_table(folder.split("holdout"), "split").to_pylist()
    trained = read_table(folder.round_table("tasks", 1), "tasks").drop_columns(["round", "group", "given"]).to_pylist()
    monkeypatch.setattr(TaskSource, "stream", lambda self, split, *_, **__: iter(held if split == "train" else trained))
    with pytest.raises(InputError, match="both trained on and held back"):
        run(rounds=2)
    with pytest.raises(InputError, match="both trained on and held back"):
        write_splits(make_job(model_folder, folder.path, evaluation={"size": 9}).plan, folder)
    assert folder.finished_rounds() == 1


def test_a_key_that_is_newer_than_a_run_takes_its_default_and_no_other_value(run, plan_of, monkeypatch):
    job = run()
    monkeypatch.setattr("verigrad.experiments.plans.settings_class", lambda values: LaterPipeline)
    later = resume_plan(plan_of(LaterPipeline), job.folder)
    assert later.config.training.novelty == 3
    assert later.keys == job.plan.keys != plan_of(LaterPipeline).keys
    with pytest.raises(InputError, match=r"\(training\.novelty was 3, is 4\)"):
        resume_plan(plan_of(LaterPipeline, training={"novelty": 4}), job.folder)
    with pytest.raises(InputError, match=r"\(seed was 0, is 1\)"):
        resume_plan(plan_of(LaterPipeline, seed=1), job.folder)


def test_a_new_task_family_makes_another_run_of_a_pipeline_that_lists_none(run, plan_of, monkeypatch):
    folder = run(rounds=1).folder
    monkeypatch.setitem(FAMILIES, "novel", FAMILIES["movement"])
    with pytest.raises(InputError, match=r"sources was .*, is .*'novel'"):
        resume_plan(plan_of(), folder)


def test_a_section_that_is_turned_on_with_its_defaults_is_named(run, plan_of):
    with pytest.raises(InputError, match=r"algorithm\.robustness\.epsilon\.start was None, is 0\.075"):
        resume_plan(plan_of(algorithm={"robustness": True}), run().folder)


def test_later_code_evaluates_a_run_on_its_own_tasks_unless_others_are_asked_for(run, upgrade, monkeypatch):
    folder = run(rounds=1).folder
    upgrade()
    monkeypatch.setattr("verigrad.text.rescore._score", lambda runtime, tasks, label: {"ids": tasks["id"]})
    adapter, held = find_adapter(folder.path), read_table(folder.split("holdout"), "split")["id"]
    assert score_on_split(adapter.config, None, "holdout", adapter)["ids"] == held
    reseeded = adapter.config.model_copy(update={"seed": 1})
    assert score_on_split(reseeded, None, "holdout", adapter)["ids"] != held


def test_later_code_leaves_the_runs_own_holdout_out_of_given_pairs(run, upgrade, tmp_path):
    held = read_table(run("first", rounds=1).folder.split("holdout"), "split")["question"][0].as_py()
    pairs = [{"prompt": prompt, "chosen": "a", "rejected": "b"} for prompt in (held, "Another?")]
    (tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    rule = {"name": "dpo", "pairs": str(tmp_path / "pairs.jsonl")}
    run(rounds=1, algorithm=rule)
    upgrade()
    trained_on = read_whole_table(run(rounds=2, algorithm=rule).folder, "tasks")
    assert set(trained_on["question"].to_pylist()) == {"Another?"}


def test_a_default_may_be_stated_and_any_other_value_makes_another_run(plan_of):
    stated = plan_of(seed=0, lora={"rank": 8}, reward={"verifiers": [{"name": "auto", "weight": 1}]})
    assert stated.variant == plan_of().variant
    rules = [{"name": name} for name in ("grpo", "dapo", "sdpo", "ppo", "dpo", "sft")]
    rules += [{"robustness": True}, {"robustness": {"epsilon": 0.1}}, {"robustness": {"pgd_steps": 1}}]
    plans = [plan_of(algorithm=rule) for rule in rules] + [plan_of(phases={"a": {"algorithm": rule}}) for rule in rules]
    assert len({plan.key("train") for plan in plans}) == len({plan.variant for plan in plans}) == len(plans)


def test_token_budgets_may_be_lowered_in_phases_too(run, plan_of):
    with pytest.raises(Killed):
        run(stages=counting_rollouts([], kill_after=1), phases=PHASES)
    phases = PHASES | {"a": {"rounds": 1, "training": {"micro_batch_tokens": 99}}}
    lowered = {"phases": phases, "training": {"micro_batch_tokens": 200}, "sampler": {"batch_tokens": 300}}
    rolled_out = []
    job = run(stages=counting_rollouts(rolled_out), **lowered)
    assert set(rolled_out) == {2}
    assert job.plan.variant == plan_of(phases=PHASES).variant


def test_a_comparison_keeps_its_folders_and_refuses_two_holdouts(run, upgrade, model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    comparison = {"extends": "tiny", "seeds": [0, 1], "samples": 16, "arms": {"a": None, "b": {"lora": {"rank": 2}}}}
    content = {"pipelines": {"tiny": tiny_settings(model_folder)}, "comparisons": {"two": comparison}}
    Path("pipelines.yaml").write_text(json.dumps(content))
    first = (arms := Arms(Workspace(tmp_path), "two")).runs[0]
    run(first.folder.path, **first.plan.config.model_dump()).folder.report.touch()
    assert first.is_finished
    arms.refuse_other_holdouts()

    upgrade()
    later = Arms(Workspace(tmp_path), "two")
    assert later.runs[0].folder.path == first.folder.path
    assert not later.runs[0].is_finished
    later.runs[0].plan.write(first.folder)
    assert not later.runs[0].is_finished
    with pytest.raises(InputError, match="has other hold-out tasks"):
        later.refuse_other_holdouts()
