"""The two additions of docs/architecture.md, made to a copy of the source as it says, and an algorithm of a user's."""

import json
import os
import re
import shutil

import pyarrow.parquet as pq
import pytest
from tiny import ROOT, command, tiny_settings, write_pipelines

from verigrad.store.run_folder import RunFolder

LISTINGS = [
    ("problems/__init__.py", "import agreement,", "import sums, agreement,"),
    ("problems/__init__.py", "(syllogism.FAMILY,", "(sums.FAMILY, syllogism.FAMILY,"),
    ("problems/verifiers/__init__.py", "BUILT_IN = {", 'BUILT_IN = {"brevity": "brevity",'),
]
PENALISED = """
from verigrad.algorithms import Algorithm, Metric


class Penalised(Algorithm):
    penalty: float = 0.01

    metrics = {"drift": Metric("Drift", "How far a token's log-probability has moved, squared.")}

    def advantages(self, rewards):
        return rewards - rewards.mean()

    def loss(self, batch):
        reference = batch.reference_logprobs
        drift = (batch.logprobs - reference) ** 2
        batch.log("drift", batch.token_mean(drift))
        gain = batch.advantages * batch.sampler_weights * batch.logprobs
        return batch.token_mean(self.penalty * drift - gain)
"""


@pytest.mark.slow
def test_a_family_a_verifier_and_an_algorithm_are_a_file_each(model_folder, tmp_path):
    library = shutil.copytree(ROOT / "src" / "verigrad", tmp_path / "src" / "verigrad")
    (workspace := tmp_path / "workspace").mkdir()
    files = re.findall(r"```python\n# (\S+)\n(.*?)```", (ROOT / "docs" / "architecture.md").read_text(), re.DOTALL)
    assert len(files) == 2
    for name, code in files:
        (tmp_path / name).write_text(code)
    (workspace / "penalised.py").write_text(PENALISED)
    for name, old, new in LISTINGS:
        text = (library / name).read_text()
        assert text.count(old) == 1
        (library / name).write_text(text.replace(old, new))

    settings = {
        "rounds": 1,
        "tasks": {"families": ["sums"]},
        "reward": {"verifiers": ["auto", {"name": "brevity", "options": {"letters": 4}}]},
        "training": {"minibatches": 1},
    }
    names = {
        "own": {"name": "penalised.py:Penalised"},
        "grpo": {"beta": 0, "divide_by_std": False, "aggregation": "token_mean"},
    }
    write_pipelines(
        workspace,
        **{name: tiny_settings(model_folder, **settings, algorithm=names[name]) for name in names},
    )
    norms = []
    for name in names:
        environment = os.environ | {"PYTHONPATH": str(library.parent)}
        result = command("run", name, "--no-prefect", "--out", name, cwd=workspace, env=environment)
        assert result.returncode == 0, result.stderr
        assert list(json.loads((workspace / name / "summary.json").read_text())["final"]["by_family"]) == ["sums"]
        norms.append(pq.read_table(RunFolder(workspace / name).round_table("metrics", 1))["grad_norm"][0].as_py())
    # Before any update, GRPO's ratio is one and nothing has drifted, so the two gradients are the same.
    assert norms[0] == pytest.approx(norms[1], rel=1e-4)
    assert norms[0] > 0
