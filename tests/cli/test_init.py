"""`verigrad init`, from the checkout and from an installed copy."""

import json
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from tiny import ROOT, assert_refused, files_of
from workspaces import git


def test_init_joins_a_repository_and_keeps_its_files(cli, tmp_path):
    git(tmp_path, "init")
    (folder := tmp_path / "my workspace").mkdir()
    (folder / ".gitignore").write_text("mine")
    assert cli("init", folder).stdout == f"{folder}\n"
    assert not (folder / ".git").exists()
    assert (folder / ".gitignore").read_text().startswith("mine\n/.venv/\n")
    assert "analytics = false" in (folder / ".dvc/config").read_text()

    before = files_of(folder)
    assert cli("init", folder).returncode == 0
    assert files_of(folder) == before


def test_init_replaces_nothing(cli, tmp_path):
    (tmp_path / "dvc.yaml").write_text("mine")
    assert_refused(cli("init", tmp_path), "dvc.yaml: exists already")
    assert_refused(cli("init", tmp_path / "dvc.yaml"), "is a file")
    assert files_of(tmp_path) == {"dvc.yaml": b"mine"}


def test_init_adds_what_a_workspace_lacks_and_keeps_its_edits(cli, tmp_path):
    (tmp_path / "pipelines.yaml").write_text("pipelines: {}")
    (tmp_path / "tasks").mkdir()
    (tmp_path / "tasks/__init__.py").write_text("# Another package.")
    assert_refused(cli("init", tmp_path), "__init__.py: exists already")
    (tmp_path / "tasks/__init__.py").unlink()
    assert "pipelines.yaml: is kept" in cli("init", tmp_path).stderr

    (tmp_path / "flows/train.py").write_text("# Edited.")
    before = files_of(tmp_path)
    (tmp_path / "tasks/stages.py").unlink()
    assert cli("init", tmp_path).returncode == 0
    assert files_of(tmp_path) == before
    assert before["pipelines.yaml"] == b"pipelines: {}"


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_writes_a_workspace_that_runs(tmp_path, model_folder, source):
    def call(*arguments, cwd=tmp_path):
        done = subprocess.run(list(map(str, arguments)), cwd=cwd, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done

    copy = tmp_path / "source"
    for name in git(ROOT, "ls-files", "--cached", "--others", "--exclude-standard").splitlines():
        if (ROOT / name).exists():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    if source == "wheel":
        call(sys.executable, "-m", "pip", "wheel", "--no-deps", copy)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        for arguments in (["init"], ["add", "--all"], ["commit", "--message", "Copy"]):
            git(copy, *arguments)
        requirement = f"git+{copy.as_uri()}"
    call(sys.executable, "-m", "venv", "--without-pip", "my env")
    python = tmp_path / "my env/bin/python"
    call(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", requirement)
    shutil.rmtree(copy)
    (packages,) = tmp_path.glob("my env/lib/*/site-packages")
    assert [path.name for path in packages.iterdir() if path.suffix != ".dist-info"] == ["verigrad"]
    # The dependencies are borrowed, to save minutes. The checkout is not, since a listed folder's .pth is not read.
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert Path(call(python, "-c", "import verigrad; print(verigrad.__file__)").stdout).is_relative_to(packages)

    verigrad, root = python.with_name("verigrad"), tmp_path / "my workspace"
    call(verigrad, "init", root)
    assert files_of(root / "flows") == {path.name: path.read_bytes() for path in ROOT.glob("flows/*.py")}
    if source == "git":
        # pip built the same wheel from it.
        return
    changes = [f"model.name={model_folder}", "rounds=1", "evaluation.size=4", "evaluation.validation_size=4"]
    result = call(verigrad, "run", "quickstart", *(f"--set={change}" for change in changes), cwd=root)
    assert "Recorded in DVC." in result.stderr
    assert json.loads((root / "data/runs/quickstart/summary.json").read_text())["status"] == "completed"
    assert (packages / "verigrad/experiments/model_card.md.jinja").is_file()
