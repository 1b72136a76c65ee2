"""Workspaces that `verigrad init` wrote, with a tiny pipeline as their experiment."""

import os
import subprocess
import sys
from pathlib import Path

from tiny import BY_LENGTH, command, tiny_settings, write_pipelines

from verigrad.config.overrides import merge

EXPERIMENT = Path("data/experiments/tiny")
WEIGHTS = Path("adapter/adapter_model.safetensors")
# As after `source .venv/bin/activate`, for a user whom git knows.
ACTIVATED = {
    "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    **{f"GIT_{role}_{key}": "test" for role in ("AUTHOR", "COMMITTER") for key in ("NAME", "EMAIL")},
}


def write_tiny(root, model_folder, **changes):
    write_pipelines(root, tiny=tiny_settings(model_folder, **merge({"rounds": 2, **BY_LENGTH}, changes)))


def make_workspace(root, model_folder):
    assert command("init", root).returncode == 0
    write_tiny(root, model_folder)
    return root


def git(root, *arguments):
    options = {"capture_output": True, "text": True, "check": True, "env": os.environ | ACTIVATED}
    return subprocess.run(["git", *map(str, arguments)], cwd=root, **options).stdout


def dvc(root, *arguments):
    result = command(*arguments, cwd=root, program="dvc", env=os.environ | ACTIVATED)
    assert result.returncode == 0, result.stderr
    return result.stdout


def stages_run_by_repro(root):
    lines = dvc(root, "repro").splitlines()
    return [line.split("'")[1] for line in lines if line.startswith("Running stage")]
