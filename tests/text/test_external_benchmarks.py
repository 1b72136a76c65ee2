"""External benchmarks, scored in a run and by `verigrad evaluate`."""

import json
from pathlib import Path

import pytest
from tiny import assert_refused, make_job

from verigrad.util.errors import InputError

pytestmark = pytest.mark.usefixtures("among_own_tasks")


def test_a_benchmark_that_is_too_long_is_refused_before_any_round(model_folder):
    Path("long.csv").write_text(f"question,answer\n{'x' * 5000},1\n")
    job = make_job(model_folder, "run", benchmarks={"sets": [{"name": "gsm8k", "path": "long.csv"}]}, rounds=1)
    with pytest.raises(InputError, match=r"do not fit the model's 2048: gsm8k.*benchmarks\.max_new_tokens"):
        job.run()
    assert not job.folder.finished_rounds()


def test_benchmarks_are_scored_before_and_after_and_by_evaluate(cli):
    sets = "benchmarks={sets: [{name: gsm8k, path: many.csv}], size: 200, max_new_tokens: 2}"
    result = cli("run", "own", "--no-prefect", "--set", sets, "--set", "rounds=2", "--out", "run")
    assert result.returncode == 0, result.stderr
    gsm8k = json.loads(Path("run/summary.json").read_text())["benchmarks"]["gsm8k"]
    assert (gsm8k["baseline"]["n"], gsm8k["final"]["k"], 0 < gsm8k["trained_on"] < 20) == (200, 2, True)
    assert "holds 500 rows, and GSM8K has 1,319" in result.stderr
    for text in (result.stdout, Path("run/report.html").read_text()):
        assert all(words in text for words in ("GSM8K, 200 tasks", "truth for a small model", "no fair test"))

    Path("sums.csv").unlink()
    scores = json.loads(cli("evaluate", "run", "--benchmark", "GSM8K=many.csv").stdout)["benchmarks"]["gsm8k"]
    assert scores.items() >= gsm8k["final"].items()
    assert {"avg_at_k", "pass_at_k", "cons_at_k"} <= scores.keys()
    assert cli("export", "run", "model").returncode == 0


def test_a_model_is_benchmarked_outside_any_workspace(cli, model_folder):
    Path("pipelines.yaml").unlink()
    result = cli("evaluate", model_folder, "--benchmark", "aime2024=sums.csv", "--set", "benchmarks.max_new_tokens=2")
    assert json.loads(result.stdout)["benchmarks"]["aime2024"]["n"] == 20
    assert_refused(cli("evaluate", model_folder, "--benchmark", "gsm9k"), "'gsm8k', 'math500' or 'aime2024'")
