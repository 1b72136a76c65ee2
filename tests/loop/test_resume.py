"""A run that is broken off, damaged or extended ends as an unbroken one does."""

import itertools
import json
import logging
import os
import re
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import pandas as pd
import pydantic
import pytest
from runs import as_dvc_does
from tiny import Killed, adapter_bytes, counting_rollouts, files_of, make_job, make_model

from verigrad.store.files import read_json
from verigrad.text.stages import TEXT_STAGES
from verigrad.util.errors import InputError, RunError

PLAIN = TEXT_STAGES
# Everything that a resume has to bring back: Adam, the average, the KL reference and the order of minibatches.
STATEFUL = {"ema": {"enabled": True}, "training": {"epochs": 2}}


@pytest.fixture(scope="module")
def unbroken_runs():
    return {}


@pytest.fixture
def unbroken(run, unbroken_runs):
    """A finished run to compare with. These tests share it, so none may change it or patch what it does."""

    def unbroken(**changes):
        if (key := repr(changes)) not in unbroken_runs:
            unbroken_runs[key] = run(f"unbroken {len(unbroken_runs)}", **changes)
        return unbroken_runs[key]

    return unbroken


@pytest.mark.parametrize("prompts", [5, 4])
def test_a_run_killed_after_each_round_in_turn_ends_as_an_unbroken_one(run, prompts):
    settings = {
        "rounds": 4,
        "ema": {"enabled": True},
        "training": {"epochs": 2, "prompts_per_round": prompts, "decay_fraction": 0.5},
    }
    rolled_out = []
    for done in range(4):
        with pytest.raises(Killed):
            run(stages=counting_rollouts(rolled_out, kill_after=done), **settings)
    resumed, unbroken = run(stages=counting_rollouts(rolled_out), **settings), run("unbroken", **settings)
    assert rolled_out == [1, 2, 3, 4]
    assert files_of(resumed.folder.path) == files_of(unbroken.folder.path)


def test_a_kill_after_each_write_in_turn(run, tmp_path, monkeypatch):
    """The folder is copied as each file or adapter lands, which is every state that a kill can leave."""
    settings = {"rounds": 2, "ema": {"enabled": True}, "evaluation": {"size": 2, "validation_size": 2, "k": 1}}
    states = (tmp_path / f"state {number}" for number in itertools.count())
    copies = []

    def and_copy(move):
        def moved(source, target):
            move(source, target)
            copies.append(shutil.copytree(tmp_path / "unbroken", next(states)))

        return moved

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", and_copy(os.replace))
        patch.setattr(Path, "rename", and_copy(os.rename))
        expected = files_of(run("unbroken", **settings).folder.path)
    assert len(copies) > 30
    for copy in copies:
        assert files_of(run(copy.name, **settings).folder.path) == expected, copy.name


def cut_short(path):
    path.write_bytes(path.read_bytes()[:1000])


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-40] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("damage", [cut_short, flip_a_bit])
@pytest.mark.parametrize("damaged", [1, 2], ids=["the newest", "all"])
def test_a_damaged_checkpoint_is_named_and_costs_no_round(run, unbroken, tmp_path, caplog, damage, damaged):
    with pytest.raises(Killed):
        run(stages=counting_rollouts([], kill_after=3), rounds=4, **STATEFUL)
    for path in sorted((tmp_path / "run/.work/checkpoints").iterdir())[-damaged:]:
        damage(path)
    rolled_out = []
    resumed = run(stages=counting_rollouts(rolled_out), rounds=4, **STATEFUL)
    assert "0000003.safetensors: the checkpoint is damaged" in caplog.text
    assert "not exactly" not in caplog.text
    assert rolled_out == [4]
    assert files_of(resumed.folder.path) == files_of(unbroken(rounds=4, **STATEFUL).folder.path)


def test_a_rebuild_that_does_not_match_the_stored_rounds_says_so(run, caplog, monkeypatch):
    shutil.rmtree(run(rounds=1).folder.work)
    monkeypatch.setattr("verigrad.algorithms.optimizer.learning_rate_factor", lambda *_: 0.1)
    run(rounds=2)
    assert "From round 1 the rebuilt weights are not exactly the run's" in caplog.text


def test_other_code_is_named_and_scores_before_and_after_again(run, caplog, monkeypatch):
    run(rounds=1)
    monkeypatch.setattr("verigrad.loop.code_version._version_of", lambda package: "99")
    scored = []
    run(
        stages=replace(TEXT_STAGES, evaluate=lambda *given: scored.append(given[3]) or PLAIN.evaluate(*given)), rounds=1
    )
    assert re.search(r"The code has changed .* packages\.torch was \S+, is 99", caplog.text)
    assert scored[:2] == ["baseline", "final"]


def test_old_checkpoints_are_pruned(run):
    assert sorted(path.stem for path in run(rounds=5).folder.checkpoints.iterdir()) == ["0000004", "0000005"]


@pytest.mark.parametrize("keep_checkpoints", [True, False], ids=["in place", "after dvc pull"])
def test_raising_rounds_extends_a_finished_run(run, unbroken, keep_checkpoints):
    short = run(rounds=2, **STATEFUL)
    if not keep_checkpoints:
        shutil.rmtree(short.folder.work)
    rolled_out = []
    extended = run(stages=counting_rollouts(rolled_out), rounds=4, **STATEFUL)
    assert rolled_out == [3, 4]
    assert files_of(extended.folder.path) == files_of(unbroken(rounds=4, **STATEFUL).folder.path)


def test_the_validation_that_ended_a_run_does_not_count_towards_a_plateau(run):
    settings = {"evaluation": {"every": 2}, "plateau": {"window": 3, "threshold": 1, "min_rounds": 0}}
    run(rounds=3, **settings)
    extended, unbroken = run(rounds=9, **settings), run("unbroken", rounds=9, **settings)
    assert extended.folder.finished_rounds() == unbroken.folder.finished_rounds() == 4
    assert adapter_bytes(extended) == adapter_bytes(unbroken)


def test_extending_a_run_whose_rate_decayed_keeps_its_rounds_and_warns(run, caplog):
    decaying = {"training": {"decay_fraction": 1, "warmup_updates": 0}}
    before = files_of(run(rounds=2, **decaying).folder.rounds)
    shutil.rmtree(run("rebuilt", rounds=2, **decaying).folder.work)
    extended, rebuilt = run(rounds=4, **decaying), run("rebuilt", rounds=4, **decaying)
    assert "ran towards round 2" in caplog.text
    assert before.items() < files_of(extended.folder.rounds).items()
    assert pd.read_parquet(extended.folder.rounds / "metrics").horizon.tolist() == [2, 2, 4, 4]
    assert files_of(rebuilt.folder.path) == files_of(extended.folder.path)


def test_rounds_may_be_lowered_to_what_is_finished_and_no_further(run, tmp_path):
    with pytest.raises(Killed):
        run(stages=counting_rollouts([], kill_after=2), rounds=9)
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert (summary["status"], summary["rounds"]) == ("interrupted", 2)
    before = files_of(tmp_path / "run")
    with pytest.raises(InputError, match="holds 2 finished rounds, and rounds is now 1"):
        run(rounds=1)
    assert files_of(tmp_path / "run") == before
    assert files_of(run(rounds=2).folder.path) == files_of(run("short", rounds=2).folder.path)


def test_a_checkpoint_from_another_course_is_not_used(run):
    """`dvc checkout` can bring back tables with the same settings and round, but other weights."""
    decaying = {"training": {"decay_fraction": 1}}
    run(rounds=1, **decaying)
    folder, other = run(rounds=2, **decaying).folder, run("other", rounds=2, **decaying).folder
    shutil.copytree(other.rounds, folder.rounds, dirs_exist_ok=True)
    shutil.rmtree(folder.mirror)
    assert adapter_bytes(run(rounds=3, **decaying)) == adapter_bytes(run("other", rounds=3, **decaying))


def checkout(saved, folder):
    """What `dvc exp run` does first: the folder is put back as dvc.lock has it, but for what DVC ignores."""
    for path in folder.iterdir():
        if path.name != ".work":
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    shutil.copytree(saved, folder, ignore=shutil.ignore_patterns(".work"), dirs_exist_ok=True)


@pytest.mark.parametrize("locked", [{"rounds": 2}, {"seed": 1}], ids=["an extension", "other settings"])
def test_finished_rounds_outlast_a_checkout(run, unbroken, model_folder, tmp_path, locked):
    saved, rolled_out = shutil.copytree(run(**locked).folder.path, tmp_path / "saved"), []
    with pytest.raises(Killed):
        as_dvc_does(model_folder, tmp_path / "run", counting_rollouts([], kill_after=3), rounds=4)
    checkout(saved, tmp_path / "run")
    resumed = as_dvc_does(model_folder, tmp_path / "run", counting_rollouts(rolled_out), rounds=4)
    assert rolled_out == [4]
    assert files_of(resumed.folder.rounds) == files_of(unbroken(rounds=4).folder.rounds)
    assert adapter_bytes(resumed) == adapter_bytes(unbroken(rounds=4))


def test_a_checkout_under_a_running_job_is_named_and_costs_no_round(run, unbroken, tmp_path):
    saved = shutil.copytree(run(rounds=2).folder.path, tmp_path / "saved")

    def generate_tasks(runtime, number, draw):
        if number == 4:
            checkout(saved, tmp_path / "run")
        return PLAIN.generate_tasks(runtime, number, draw)

    with pytest.raises(RunError, match="replaced files here during the run"):
        run(stages=replace(TEXT_STAGES, generate_tasks=generate_tasks), rounds=4)
    resumed = run(stages=counting_rollouts([], kill_after=0), rounds=4)
    assert files_of(resumed.folder.path) == files_of(unbroken(rounds=4).folder.path)


def test_a_resume_after_an_input_file_changed_is_refused(run, model_folder, tmp_path):
    model = {"name": str(shutil.copytree(model_folder, tmp_path / "model"))}
    with pytest.raises(Killed):
        run(stages=counting_rollouts([], kill_after=1), model=model)
    before = files_of(tmp_path / "run")
    make_model(initializer_range=0.3).save_pretrained(model["name"])
    with pytest.raises(InputError, match=r"model\.revision was sha256"):
        run(model=model)
    assert files_of(tmp_path / "run") == before


def test_dvc_sets_stale_rounds_aside_and_brings_them_back(run, model_folder, tmp_path, caplog):
    path, rolled_out = tmp_path / "by dvc", []
    with pytest.raises(Killed):
        as_dvc_does(model_folder, path, counting_rollouts([], kill_after=2))
    with caplog.at_level(logging.INFO, "verigrad"):
        assert adapter_bytes(as_dvc_does(model_folder, path, seed=1)) == adapter_bytes(run("other", seed=1))
        resumed = as_dvc_does(model_folder, path, counting_rollouts(rolled_out))
    assert "The 2 stored rounds do not go with these settings" in caplog.text
    assert "Rebuilding" not in caplog.text
    assert rolled_out == [3]
    assert files_of(resumed.folder.rounds) == files_of(run().folder.rounds)

    assert adapter_bytes(as_dvc_does(model_folder, path, rounds=1)) == adapter_bytes(run("short", rounds=1))
    for seed in (2, 3):
        as_dvc_does(model_folder, path, rounds=1, seed=seed)
    assert len(list(resumed.folder.set_aside.iterdir())) == 4


def test_a_stop_that_lands_inside_pydantic_is_still_a_stop(model_folder, tmp_path):
    class Inner(pydantic.BaseModel):
        @pydantic.model_serializer
        def stopped(self):
            raise KeyboardInterrupt

    class Outer(pydantic.BaseModel):
        value: Annotated[int, pydantic.BeforeValidator(lambda value: Inner().model_dump())]

    job = make_job(model_folder, tmp_path, replace(TEXT_STAGES, generate_tasks=lambda *given: Outer(value=1)))
    with pytest.raises(KeyboardInterrupt):
        job.run()
    assert read_json(job.folder.summary)["status"] == "interrupted"
