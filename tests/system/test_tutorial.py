"""docs/tutorial.md, followed to the letter but for a shorter run."""

import json

import pytest
from tutorials import follow
from workspaces import dvc

SHORTER = {"rounds: 12": "rounds: 1", "validation_size: 48": "validation_size: 4\n      size: 50", "k: 2": "k: 1"}


@pytest.mark.slow
def test_the_tutorials_commands_run(tmp_path):
    printed = follow("tutorial.md", tmp_path, SHORTER)
    assert all(words in printed for words in ('"answer": "2025-10-04"', "Nothing was found", "Diagnosis", "Wrong"))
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
