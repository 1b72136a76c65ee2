"""After `kill -9`, nothing that a command started lives on."""

import contextlib
import json

import psutil
import pytest
from served import background, serving, wait_for
from tiny import BY_LENGTH, tiny_settings
from vllm_servers import are_gone

# A reward that starts a program of its own.
REWARD = """
import subprocess

program = subprocess.Popen(["sleep", "600"])

def reward(completion):
    return "e" in completion
"""


@pytest.fixture
def root(tmp_path, model_folder):
    (root := tmp_path / "workspace").mkdir()
    (root / "reward.py").write_text(REWARD)
    endless = {"rounds": 99999, "plateau": {"enabled": False}, "reward": {"verifiers": "reward.py:reward"}}
    content = {
        "pipelines": {"tiny": tiny_settings(model_folder, **BY_LENGTH, **endless)},
        "comparisons": {"two": {"extends": "tiny", "samples": 1_600_000, "arms": {"a": None, "b": None}}},
    }
    (root / "pipelines.yaml").write_text(json.dumps(content))
    return root


def assert_takes_its_family_along(process, root, log):
    wait_for(lambda: list(root.glob("data/**/rounds/metrics/0*")) or process.poll() is not None)
    assert process.poll() is None, log.read_text()
    family = process.children(recursive=True)
    assert "sleep" in [each.name() for each in family]
    process.kill()
    try:
        wait_for(lambda: are_gone(family), 90)
    finally:
        for each in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()


@pytest.mark.parametrize(
    "arguments",
    [
        pytest.param("verigrad compare two --no-prefect", marks=pytest.mark.slow),
        pytest.param("verigrad compare two", marks=pytest.mark.slow),
        pytest.param(
            "torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 -m verigrad run tiny --no-prefect",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_command_takes_its_runs_servers_and_rewards_along(root, tmp_path, arguments):
    with background(*arguments.split(), cwd=root, log=tmp_path / "log", CUDA_VISIBLE_DEVICES="") as process:
        assert_takes_its_family_along(process, root, tmp_path / "log")


@pytest.mark.slow
def test_serve_takes_its_server_and_its_runs_along(root):
    with serving(root) as served:
        served.start("tiny")
        assert_takes_its_family_along(served.process, root, served.log)
