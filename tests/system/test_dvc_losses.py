"""Under real DVC, nothing of the user's is stored or deleted, and no stale or damaged result is current."""

import json
import os
import shutil

import pytest
from tiny import command, files_of
from workspaces import ACTIVATED, EXPERIMENT, WEIGHTS, dvc, git, make_workspace, stages_run_by_repro, write_tiny

import verigrad
from verigrad.experiments.dvc_record import record_in_dvc
from verigrad.experiments.workspace import Workspace
from verigrad.util.errors import InputError
from verigrad.util.paths import TEMPLATE

pytestmark = pytest.mark.slow

SETTINGS = {"rounds": 1, "evaluation": {"size": 2, "validation_size": 2, "k": 1}}
OUTSIDE = {"reward": {"verifiers": "mine/reward.py:reward"}, **SETTINGS}
REWARD = """
import helper

def reward(completion):
    return helper.has(open("data/inputs/letter.txt").read(), completion)
"""


def changed_stages(root):
    return set(json.loads(dvc(root, "status", "--json")))


def repro(root, *arguments):
    return command("repro", *arguments, cwd=root, program="dvc", env=os.environ | ACTIVATED)


def run(root, overrides=None):
    return verigrad.run("tiny", overrides, workspace=root, prefect=False)


@pytest.fixture(scope="module")
def recorded(tmp_path_factory, model_folder):
    root = make_workspace(tmp_path_factory.mktemp("losses") / "workspace", model_folder)
    (root / "mine").mkdir()
    (root / "mine/reward.py").write_text(REWARD)
    (root / "mine/helper.py").write_text("def has(letter, text):\n    return letter in text\n")
    (root / "data/inputs/letter.txt").write_text("e")
    write_tiny(root, model_folder, **OUTSIDE)
    # It fails, having nothing to check out, but leaves empty folders.
    command("checkout", cwd=root, program="dvc")
    assert any((root / EXPERIMENT).iterdir())
    run(root)
    return root


@pytest.fixture
def root(recorded, tmp_path):
    return shutil.copytree(recorded, tmp_path / "workspace")


def test_a_run_after_a_checkout_is_current_and_dvc_yaml_has_only_gained_marked_lines(recorded):
    assert changed_stages(recorded) == set()
    lines = (recorded / "dvc.yaml").read_text().splitlines()
    own = [line for line in lines if not line.endswith("# Added by verigrad.")]
    assert own == (TEMPLATE / "dvc.yaml").read_text().splitlines() != lines


@pytest.mark.parametrize(
    ("name", "stages"),
    [
        ("mine/reward.py", {"plan"}),
        ("mine/helper.py", {"plan"}),
        ("data/inputs/letter.txt", {"plan", "tasks", "baseline", "train", "evaluate"}),
    ],
)
def test_an_edit_to_anything_that_the_experiment_reads_is_noticed(root, name, stages):
    with (root / name).open("a") as file:
        file.write("\nEDITED = True\n")
    assert changed_stages(root) == stages


def test_repro_refuses_an_edited_stage_and_a_run_without_it_is_not_recorded(root):
    stages, lock = root / "tasks/stages.py", (root / "dvc.lock").read_text()
    stages.write_text(stages.read_text().replace("return verdicts", "return verdicts.slice(0)"))
    assert "tasks/stages.py: was edited" in repro(root, "--force", "--single-item", "train").stderr
    run(root)
    assert (root / "dvc.lock").read_text() == lock


def test_a_users_file_is_neither_deleted_by_repro_nor_put_in_the_cache(root):
    other = run(root, {"seed": 1}).folder
    for folder in (root / EXPERIMENT, other):
        (folder / "adapter/notes.txt").write_text("Mine.")
        assert not record_in_dvc(Workspace(root), folder)
    assert "adapter/notes.txt: is not a file of this run" in repro(root).stderr
    assert (root / EXPERIMENT / "adapter/notes.txt").read_text() == "Mine."
    assert b"Mine." not in files_of(root / ".dvc/cache").values()


def test_a_damaged_round_is_not_recorded_and_the_cure_works(root):
    before = files_of(root / EXPERIMENT)
    path = EXPERIMENT / "rounds/metrics/0000001.parquet"
    (root / path).write_bytes(b"")
    with pytest.raises(InputError, match=f"{path}: .*`dvc checkout --force`"):
        run(root)
    dvc(root, "checkout", "--force")
    (root / EXPERIMENT / WEIGHTS).write_bytes(before[str(WEIGHTS)][:-64] + bytes(64))
    run(root)
    assert files_of(root / EXPERIMENT) == before
    assert changed_stages(root) == set()


def test_repro_follows_a_file_that_the_reward_reads_and_keeps_every_set_of_rounds(root, tmp_path):
    first, letter = files_of(root / EXPERIMENT), root / "data/inputs/letter.txt"
    for other in "aio":
        letter.write_text(other)
        assert "Running stage 'train'" in dvc(root, "repro", "--single-item", "train")
    letter.write_text("s")
    assert stages_run_by_repro(root) == ["plan", "tasks", "baseline", "train", "evaluate", "report"]
    fresh = verigrad.run("tiny", out=tmp_path / "fresh", workspace=root, prefect=False)
    assert files_of(root / EXPERIMENT) == files_of(fresh.folder) != first
    letter.write_text("e")
    assert "Resuming after round 1 of 1" in repro(root, "--single-item", "train").stderr
    for name in ("rounds/metrics/0000001.parquet", str(WEIGHTS)):
        assert (root / EXPERIMENT / name).read_bytes() == first[name]


def test_a_setting_that_comes_from_a_variable_is_never_taken_for_current(tmp_path, model_folder, monkeypatch):
    root = make_workspace(tmp_path / "workspace", model_folder)
    (root / "data/inputs/reward.py").write_text("def reward(completion, letter):\n    return letter in completion\n")
    verifier = {"name": "data/inputs/reward.py:reward", "options": {"letter": {"env": "LETTER"}}}
    write_tiny(root, model_folder, **SETTINGS, reward={"verifiers": [verifier]})
    monkeypatch.setenv("LETTER", "e")
    run(root)
    monkeypatch.setenv("LETTER", "a")
    dvc(root, "repro", "plan")
    assert "train" in changed_stages(root)


def test_a_workspace_needs_no_tasks_or_flows(root):
    for name in ("tasks", "flows"):
        shutil.rmtree(root / name)
    assert "Running stage 'plan'" in dvc(root, "repro", "--force", "plan")
    (root / "dvc.lock").unlink()
    run(root)
    assert changed_stages(root) == set()


def test_a_users_dvc_file_is_kept_and_a_runs_own_is_replaced(root):
    def run_in(name, seed):
        return verigrad.run("tiny", {"seed": seed}, out=root / name, workspace=root, prefect=False)

    (root / "data/corpus").mkdir()
    (root / "data/corpus/a.txt").write_text("Mine.")
    dvc(root, "add", "data/corpus")
    shutil.rmtree(root / "data/corpus")
    mine = (root / "data/corpus.dvc").read_text()
    with pytest.raises(InputError, match=r"corpus\.dvc: may track data of yours"):
        run_in("data/corpus", 1)

    shutil.rmtree(run_in("data/own", 1).folder)
    first = (root / "data/own.dvc").read_text()
    run_in("data/own", 2)
    assert (root / "data/own.dvc").read_text() != first

    shutil.rmtree(root / ".dvc/cache")
    with pytest.raises(InputError, match=r"corpus\.dvc: may track data of yours"):
        run_in("data/corpus", 1)
    assert (root / "data/corpus.dvc").read_text() == mine
    assert not (root / "data/corpus").exists()


def test_files_that_no_clone_gets_are_checked_but_not_listed(tmp_path, model_folder):
    root, outside, clone = (
        make_workspace(tmp_path / "workspace", model_folder),
        tmp_path / "letter.txt",
        tmp_path / "clone",
    )
    outside.write_text("e")
    (root / "private.txt").write_text("")
    with (root / ".gitignore").open("a") as file:
        file.write("private.txt\n")
    letters = f"open({str(outside)!r}).read() + open('private.txt').read()"
    (root / "data/inputs/reward.py").write_text(f"def reward(completion):\n    return {letters} in completion\n")
    write_tiny(root, model_folder, **SETTINGS, reward={"verifiers": "data/inputs/reward.py:reward"})
    run(root)
    assert ".txt" not in (root / "dvc.yaml").read_text()
    git(root, "add", "--all")
    git(root, "commit", "--message", "Run")
    git(root, "clone", ".", clone)
    shutil.copytree(root / ".dvc/cache", clone / ".dvc/cache")
    dvc(clone, "checkout")
    assert stages_run_by_repro(clone) == ["plan"]
    assert files_of(run(clone).folder) == files_of(root / EXPERIMENT)

    outside.write_text("a")
    assert f"{outside}: has changed since the stored results read it" in repro(root).stderr


def test_a_line_for_a_file_that_is_gone_is_dropped(root, model_folder):
    (root / "mine").rename(root / "data/inputs/mine")
    write_tiny(root, model_folder, **SETTINGS, reward={"verifiers": "data/inputs/mine/reward.py:reward"})
    assert command("step", "plan", cwd=root).returncode == 0
    assert "mine/" not in (root / "dvc.yaml").read_text()
