"""docs/tutorial.md, followed to the letter but for shorter runs."""

import json

import pytest
from tutorials import follow
from workspaces import dvc

FEWER = "printf '    rounds: 1\\n    evaluation: {validation_size: 4, size: 50, k: 1}\\n' >> pipelines.yaml"
SHORTER = {check: f"{FEWER}\n{check}" for check in ("verigrad check tickets", "verigrad check dates")}


@pytest.mark.slow
def test_the_tutorials_commands_run(tmp_path):
    printed = follow("tutorial.md", tmp_path, SHORTER)
    assert all(words in printed for words in ('"answer": "repairs"', "Wrong"))
    assert (printed.count("Nothing was found"), printed.count("Diagnosis")) == (2, 2)
    for name in ("tickets", "dates"):
        summary = json.loads((tmp_path / name / "data/experiments" / name / "summary.json").read_text())
        assert (summary["status"], summary["rounds"]) == ("completed", 1)
    assert (tmp_path / "tickets-model/model.safetensors").is_file()

    # Both files are inputs of DVC's.
    root = tmp_path / "dates"
    for name, line, stage in [
        ("reward.py", "# Edited.", "baseline"),
        ("dates.csv", "1.2.2000,2000-02-01,hard", "tasks"),
    ]:
        assert stage not in json.loads(dvc(root, "status", "--json"))
        with (root / "data/inputs" / name).open("a") as file:
            file.write(line)
        dvc(root, "repro", "plan")
        assert stage in json.loads(dvc(root, "status", "--json"))
