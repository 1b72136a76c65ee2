"""A few rows that are far too long stop no run, and flatter no score."""

import json
import logging
from pathlib import Path

import pytest
from shipping import chat_server, completion
from tiny import assert_refused, write_pipelines

import verigrad
from verigrad.envs.sources.mix import retention_sets
from verigrad.experiments.plans import resolve_plan
from verigrad.experiments.workspace import Workspace
from verigrad.store.parquet import read_table
from verigrad.store.run_folder import RunFolder

pytestmark = pytest.mark.usefixtures("without_plots")

LONG = "word " * 3000
QUICK = {"rounds": 1, "training": {"prompts_per_round": 2}, "algorithm": {"group_size": 2}, "evaluation": {"k": 1}}
SPLITS = ["train"] * 40 + ["validation"] * 10 + ["test"] * 10
# The first row of each split. Its line is one more.
TRAIN, VALIDATION, HOLDOUT = 0, 40, 50


def write_rows(changes, name="rows.jsonl"):
    rows = [{"question": f"Is {n} odd?", "answer": ("no", "yes")[n % 2], "split": s} for n, s in enumerate(SPLITS)]
    Path(name).write_text("".join(f"{json.dumps(row | changes.get(n, {}))}\n" for n, row in enumerate(rows)))
    return name


def long_questions(*rows):
    return {row: {"question": f"{row} {LONG}"} for row in rows}


@pytest.fixture(autouse=True)
def declare(model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("verigrad.api.show_log", lambda: None)
    # It passes any answer, so every task that is wrong was not asked.
    Path("any.py").write_text("def reward(completion):\n    return 1.0\n")

    def declare(changes, **keys):
        settings = {"model": str(model_folder), "tasks": write_rows(changes), "reward": {"verifiers": "any.py:reward"}}
        write_pipelines(tmp_path, mine=settings | QUICK | keys)

    return declare


def planned():
    return resolve_plan(Workspace(Path()).pipelines, "mine")


def test_a_held_back_prompt_that_does_not_fit_counts_as_wrong(declare, cli):
    declare(long_questions(TRAIN, VALIDATION, HOLDOUT), evaluation={"k": 1, "perturbations": ["embedding"]})
    result = cli("run", "mine", "--no-prefect", "--out", "run")
    assert result.returncode == 0, result.stderr
    account = "2 of the 20 validation and hold-out tasks do not fit the model's 2048: rows.jsonl:41, rows.jsonl:51."
    assert account in result.stderr
    assert "rows.jsonl:41, rows.jsonl:51" in Path("run/report.html").read_text()
    assert "on 10 tasks, with 1 counted as wrong" in " ".join(result.stdout.split())
    summary = json.loads(Path("run/summary.json").read_text())
    for scores in (summary["baseline"], summary["final"]):
        assert (scores["n"], scores["accuracy"], scores["avg_at_k"], scores["too_long"]) == (10, 0.9, 0.9, 1)
    assert (
        read_table(RunFolder(Path("run")).round_table("metrics", 1), "metrics")["validation_accuracy"][0].as_py() == 0.9
    )

    assert cli("replay", "run", "--round", 1, "--stage", "evaluate").returncode == 0
    assert json.loads(cli("evaluate", "run").stdout)["accuracy"] == 0.9
    with chat_server(lambda body: completion("yes")) as (url, requests):
        served = json.loads(cli("evaluate", "run", "--url", url).stdout)
    assert (len(requests), served["n"], served["accuracy"]) == (9, 10, 0.9)


def test_check_names_the_rows(declare, cli, monkeypatch):
    monkeypatch.setattr("verigrad.text.checks.answers._MOST_GROUPS", 2)
    declare(long_questions(HOLDOUT) | {VALIDATION: {"answer": LONG}})
    result = cli("check", "mine")
    assert "ok      Some prompts are too long" in result.stdout
    assert all(words in result.stdout for words in ("2048: rows.jsonl:51.", "tokens: rows.jsonl:41."))
    assert result.returncode != 2, result.stderr


def test_settings_that_leave_most_prompts_no_room_are_refused(declare, cli):
    declare({}, sampler={"max_new_tokens": 2040})
    assert_refused(
        cli("run", "mine", "--no-prefect"), "20 of the 20", "Lower prompt.examples or sampler.max_new_tokens"
    )


@pytest.mark.parametrize(
    "changes",
    [
        {TRAIN: {"answer": LONG}},
        {TRAIN: {"answer": "a line\n" * 200}},
        {row: {"answer": f"{row} {LONG}"} for row in range(4)},
        long_questions(*range(4)),
        # The examples would otherwise have to show this label.
        {TRAIN: {"question": LONG, "answer": "eh"}},
    ],
)
def test_long_training_rows_are_no_examples_and_set_no_limit(declare, changes):
    declare({})
    before = planned().config
    declare(changes)
    plan = planned()
    assert (plan.config.sampler, plan.config.prompt) == (before.sampler, before.prompt)
    examples = plan.kind.draw_split("examples").to_pylist()
    assert {(task["answer"], task["question"][:3]) for task in examples} == {("yes", "Is "), ("no", "Is ")}


def test_answers_that_are_all_too_long_leave_the_questions_room(declare):
    declare({row: {"answer": f"{row} {'word ' * 500}"} for row in range(60)}, prompt={"examples": 0})
    assert 1000 < planned().config.sampler.max_new_tokens < 2020


def test_a_long_row_of_a_retention_set_is_no_example_and_sets_no_limit(declare):
    declare({}, retention={"sources": "kept.jsonl"})
    rows = {n: {"question": f"Has {n} a square?"} for n in range(60)}
    write_rows(rows, "kept.jsonl")
    before = planned().config
    shown = retention_sets(before).examples[0]["question"]
    rows[int(shown.split()[1])]["answer"] = LONG
    write_rows(rows, "kept.jsonl")
    config = planned().config
    assert config.retention.max_new_tokens == before.retention.max_new_tokens
    assert shown not in [task["question"] for task in retention_sets(config).examples]


def test_a_line_goes_on_when_long_rows_arrive(declare, caplog):
    declare({}, promotion={"size": 10}, retention={"sources": "kept.jsonl"})
    Path("kept.jsonl").write_text("".join(f'{{"question": "{q}?", "answer": "1"}}\n' for q in (*range(9), LONG)))
    verigrad.run("mine", prefect=False, continual=True)
    write_rows(long_questions(VALIDATION, HOLDOUT) | {TRAIN: {"answer": LONG}})
    with caplog.at_level(logging.WARNING, "verigrad"):
        folder = RunFolder(verigrad.run("mine", prefect=False, continual=True).folder)
    assert "rows.jsonl:41, rows.jsonl:51." in caplog.text
    assert "retention tasks do not fit the model's 2048: kept.jsonl:10." in caplog.text
    test = json.loads(folder.promotion.read_text())
    assert (test["generation"], test["test"]) == (2, {"tasks": 10, "incumbent": 9, "candidate": 9})
