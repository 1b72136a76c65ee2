"""After `kill -9` and a resume, each tracker has one run, with every round once."""

import os
import subprocess

import pytest
from served import background, wait_for
from tiny import command, tiny_settings, write_pipelines
from trackers import HOME, READERS, assert_has_each_step_once, from_mlflow, from_tensorboard, wandb_records
from vllm_servers import are_gone
from workspaces import make_workspace, stages_run_by_repro, write_tiny

import verigrad

pytestmark = pytest.mark.slow

KEY = "sk-Planted1key2for3the4judge"
ODD_NAME = "../<b>50%</b>"
REWARD = f"""
import os, time

def has_an_e(completions, trainer_state, log_metric, api_key, **kwargs):
    if trainer_state.global_step == int(os.environ.get("HANG_AFTER", -1)):
        time.sleep(600)
    log_metric("step", trainer_state.global_step)
    log_metric({ODD_NAME!r}, 1)
    return [float("e" in text) for text in completions]
"""
ROUNDS = 40
OFFLINE = {"WANDB_MODE": "offline"}


def kill_when(condition, root, **environment):
    log = root.parent / "log"
    with background("verigrad", "run", "tiny", "--no-prefect", cwd=root, log=log, **OFFLINE, **environment) as process:
        wait_for(lambda: process.poll() is not None or condition())
        assert process.poll() is None, log.read_text()
        family = process.children(recursive=True)
        process.kill()
        wait_for(lambda: are_gone(family), 60)


@pytest.fixture(scope="module")
def root(tmp_path_factory, model_folder):
    """Killed as its trackers start, killed when they have three rounds, killed in mid-flow, and then finished."""
    (root := tmp_path_factory.mktemp("killed") / "workspace").mkdir()
    (root / "r.py").write_text(REWARD)
    verifier = {"name": "r.py:has_an_e", "options": {"api_key": KEY}, "pass_mark": 1}
    changes = {"reward": {"verifiers": verifier, "timeout": 3600}, "plateau": {"enabled": False}}
    changes["training"] = {"max_rounds_without_signal": 999}
    write_pipelines(root, tiny=tiny_settings(model_folder, rounds=ROUNDS, tracking=list(READERS), **changes))

    def has_three_rounds():
        runs = from_mlflow(root) + from_tensorboard(root)
        return [len(run.curves.get("samples", ())) for run in runs] == [3, 3] and any(root.rglob("*.wandb"))

    kill_when(lambda: any((root / HOME).glob("*mlflow.db*")), root, HANG_AFTER="1")
    kill_when(has_three_rounds, root, HANG_AFTER="3")
    kill_when(lambda: len(from_tensorboard(root)[0].curves["samples"]) > 3, root, HANG_AFTER=str(ROUNDS - 1))
    result = command("run", "tiny", "--no-prefect", cwd=root, env=os.environ | OFFLINE)
    assert result.returncode == 0, result.stderr
    assert "did not take" not in result.stderr
    return root


@pytest.mark.parametrize("tracker", READERS)
def test_a_tracker_has_one_run_with_every_round_once_and_the_settings_and_scores(root, tracker):
    run, (found,) = verigrad.Run(root / "data/runs/tiny"), READERS[tracker](root)
    assert_has_each_step_once(found, run, "loss", "mean_reward", "rewards/has_an_e", "validation_accuracy")
    assert found.curves["logged/step"] == [(number, number - 1) for number in range(1, ROUNDS + 1)]
    assert [len(points) for name, points in found.curves.items() if "50" in name] == [ROUNDS]
    assert [step for step, _ in found.curves["validation_accuracy"]] == list(range(0, ROUNDS + 1, 2))
    assert found.holdout["holdout/final"] == pytest.approx(run.summary["final"]["accuracy"])
    assert (found.name, str(found.settings["algorithm.group_size"])) == ("tiny", "4")
    assert found.settings["reward.verifiers.0.options.api_key"] == "REDACTED"


def test_no_tracker_has_the_key_or_anything_of_the_machine_or_the_code(root):
    assert [path for path in (root / HOME).rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()] == []
    (in_mlflow,) = from_mlflow(root)
    assert in_mlflow.settings["status"] == "FINISHED"
    assert [name for name in in_mlflow.settings if name.startswith("mlflow.")] == ["mlflow.runName"]
    (path,) = (root / HOME).rglob("*.wandb")
    records = wandb_records(path)
    # The client's own version and the options in use are its "telemetry", which it has no switch for.
    assert {record["type"] for record in records} == {
        "header",
        "run",
        "config",
        "history",
        "summary",
        "exit",
        "telemetry",
    }
    assert not any({"host", "git", "resume"} & record.get("run", {}).keys() for record in records)
    assert sorted(path.name for path in root.iterdir() if path.name[0] != ".") == ["data", "pipelines.yaml", "r.py"]


def test_dvc_gives_a_new_tracker_the_earlier_rounds_and_trains_nothing_again(tmp_path, model_folder):
    root = make_workspace(tmp_path / "workspace", model_folder)
    stages_run_by_repro(root)
    write_tiny(root, model_folder, tracking="tensorboard")
    assert stages_run_by_repro(root) == ["plan", "report"]
    write_tiny(root, model_folder, tracking="tensorboard", rounds=3)
    assert "train" in stages_run_by_repro(root)
    (found,) = from_tensorboard(root)
    assert_has_each_step_once(found, verigrad.Run(root / "data/experiments/tiny"), "samples")
    assert "holdout/gain" in found.holdout
    assert subprocess.run(["git", "check-ignore", "-q", HOME / "tensorboard"], cwd=root).returncode == 0
