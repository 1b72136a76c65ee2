"""The tutorials on the pipelines `agent` and `code`, followed to the letter but for a shorter run."""

import json

import pytest
from tutorials import follow

pytestmark = pytest.mark.slow


def test_the_code_tutorials_commands_run(tmp_path):
    run = "verigrad run code"
    shorter = (
        " --no-prefect --set rounds=1 --set training.prompts_per_round=4 --set training.minibatches=1"
        " --set evaluation.size=4 --set evaluation.validation_size=4"
    )
    printed = follow("tutorial-code.md", tmp_path, {run: run + shorter})
    verdicts = [json.loads(line) for line in printed.splitlines() if line.startswith('{"reward"')]
    assert [verdict["reward"] for verdict in verdicts] == [1, -1, -1]
    assert verdicts[1]["feedback"].endswith("f(3) returned 9")
    assert "This test fails" in printed.rpartition('{"reward"')[2].partition("\n")[2]
    assert json.loads((tmp_path / "functions/data/runs/code/summary.json").read_text())["status"] == "completed"


def test_the_agent_tutorials_commands_run(tmp_path):
    run = "verigrad run agent"
    shorter = (
        "sed -i '/^  agent:/,/^$/{s/rounds: 10/rounds: 1/; s/ size: 300/ size: 8/; s/_size: 96/_size: 4/; "
        "s/per_round: 16/per_round: 4/}' pipelines.yaml"
    )
    printed = follow("tutorial-agent.md", tmp_path, {run: f"{shorter}\n{run}"})
    assert all(words in printed for words in ('Call: boss("Owen")', "Nothing was found", "Ran out of turns", "Result:"))
    summary = json.loads((tmp_path / "agent/data/runs/agent/summary.json").read_text())
    assert (summary["status"], summary["rounds"]) == ("completed", 1)
    assert summary["final"]["episodes"]["calls_by_tool"]
