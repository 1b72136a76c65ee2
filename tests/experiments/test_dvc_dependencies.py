"""dvc.yaml comes to list the files that the experiment's plan names."""

import shutil
from pathlib import Path

from ruamel.yaml import YAML
from tiny import ROOT, make_job, write_pipelines

from verigrad.experiments.dvc_record import watch_inputs
from verigrad.experiments.workspace import Workspace


def test_an_algorithms_file_and_what_it_imports_become_dependencies(model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(ROOT / "dvc.yaml", tmp_path)
    write_pipelines(tmp_path, tiny={})
    Path("own.py").write_text("import shared\n")
    Path("shared.py").write_text("")
    job = make_job(model_folder, "run")
    job.plan.inputs["algorithm"]["own.py"] = "hash"
    job.plan.write(job.folder)
    watch_inputs(Workspace(tmp_path), job.folder)
    assert {"own.py", "shared.py"} <= set(YAML().load(Path("dvc.yaml"))["stages"]["plan"]["deps"])
    assert "size" not in job.plan.kind.settings("train")["evaluation"]
