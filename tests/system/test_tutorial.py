"""docs/tutorial.md, followed to the letter but for a shorter run."""

import json
import os
import re
import subprocess

import pytest
from tiny import ROOT
from workspaces import ACTIVATED, dvc

SHORTER = {"rounds: 12": "rounds: 1", "validation_size: 48": "validation_size: 4\n      size: 50", "k: 2": "k: 1"}


@pytest.mark.slow
def test_the_tutorials_commands_run(tmp_path):
    (checkout := tmp_path / "checkout").mkdir()
    (checkout / "examples").symlink_to(ROOT / "examples")
    page, script = (ROOT / "docs/tutorial.md").read_text(), ["set -e"]
    for name, language, body in re.findall(
        r"(?:Save this as `(\S+)`[^`]*(?:`\w+`[^`]*)*)?```(\w+)\n(.*?)```", page, re.S
    ):
        for old, new in SHORTER.items() if language == "yaml" else ():
            assert old in body
            body = body.replace(old, new)
        script += [body] if language == "sh" else [f"cat > {name} <<'END'\n{body}END"] if name else []
    options = {"cwd": checkout, "env": os.environ | ACTIVATED, "capture_output": True, "text": True}
    result = subprocess.run(["bash", "-c", "\n".join(script)], **options)
    assert result.returncode == 0, result.stdout + result.stderr
    assert all(
        words in result.stdout for words in ('"answer": "2025-10-04"', "Nothing was found", "Diagnosis", "Wrong")
    )
    root = tmp_path / "dates"
    assert json.loads((root / "data/experiments/dates/summary.json").read_text())["status"] == "completed"

    # Both files are inputs of DVC's.
    for name, line, stage in [
        ("reward.py", "# Edited.", "baseline"),
        ("dates.csv", "1.2.2000,2000-02-01,hard", "tasks"),
    ]:
        assert stage not in json.loads(dvc(root, "status", "--json"))
        with (root / "data/inputs" / name).open("a") as file:
            file.write(line)
        dvc(root, "repro", "plan")
        assert stage in json.loads(dvc(root, "status", "--json"))
