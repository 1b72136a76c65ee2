"""docs/tutorial-code.md, followed to the letter but for a shorter run."""

import json
import os
import re
import subprocess

import pytest
from tiny import ROOT
from workspaces import ACTIVATED

RUN = "verigrad run code"
SHORTER = (
    " --no-prefect --set rounds=1 --set training.prompts_per_round=4 --set training.minibatches=1"
    " --set evaluation.size=4 --set evaluation.validation_size=4"
)


@pytest.mark.slow
def test_the_code_tutorials_commands_run(tmp_path):
    (checkout := tmp_path / "checkout").mkdir()
    page, script = (ROOT / "docs/tutorial-code.md").read_text(), ["set -e"]
    assert RUN in page
    for name, language, body in re.findall(r"(?:Save this as `(\S+)`[^`]*)?```(\w+)\n(.*?)```", page, re.S):
        if language == "sh":
            script.append(body.replace(RUN, RUN + SHORTER))
        elif name:
            script.append(f"cat > {name} <<'END'\n{body}END")
    options = {"cwd": checkout, "env": os.environ | ACTIVATED, "capture_output": True, "text": True}
    result = subprocess.run(["bash", "-c", "\n".join(script)], **options)
    assert result.returncode == 0, result.stdout + result.stderr

    verdicts = [json.loads(line) for line in result.stdout.splitlines() if line.startswith('{"reward"')]
    assert [verdict["reward"] for verdict in verdicts] == [1, -1, -1]
    assert verdicts[1]["feedback"].endswith("f(3) returned 9")
    assert "This test fails" in result.stdout.rpartition('{"reward"')[2].partition("\n")[2]
    assert json.loads((tmp_path / "functions/data/runs/code/summary.json").read_text())["status"] == "completed"
