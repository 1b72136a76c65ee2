"""Retention sets: scored in every run, never trained on, and guarded by the gate."""

import json
from pathlib import Path
from random import Random

import pandas as pd
import pytest
import tickets
from runs import read
from tiny import assert_refused, write_pipelines

import verigrad
from verigrad.envs.sources.mix import retention_sets, task_source
from verigrad.model.renderer import Renderer
from verigrad.text.settings import TextPipeline

pytestmark = pytest.mark.usefixtures("without_plots")

TICKETS, RIDDLES = Path("data/inputs/tickets.csv"), Path("data/inputs/riddles.csv")
NAME = str(RIDDLES)


@pytest.fixture(autouse=True)
def workspace(tmp_path, ticket_model, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = Random(0)
    tickets.append(TICKETS, [tickets.ticket(rng, "billing") for _ in range(600)])
    tickets.append(RIDDLES, [tickets.riddle(rng) for _ in range(60)])
    write_pipelines(tmp_path, own=tickets.settings(ticket_model, rounds=1, evaluation={"k": 1}))


def config_with(model, **changes):
    return TextPipeline.model_validate(tickets.settings(model, **changes))


def teach_to_forget():
    """Training rows that give the riddles a team for an answer, among tickets that it learns."""
    rng = Random(1)
    tickets.append(TICKETS, [tickets.riddle(rng) | {"answer": "red", "category": "odd"} for _ in range(600)])
    return {"algorithm.name": "sft", "algorithm.data": "references", "rounds": 30, "training.learning_rate": 0.01}


def test_every_run_reports_its_retention_sets(cli):
    shown = cli("run", "own", "--no-prefect").stdout
    run = verigrad.Run("data/runs/own")
    scores = run.summary["retention"][NAME]
    assert scores["baseline"] == scores["final"]
    assert (scores["final"]["n"], scores["final"]["accuracy"]) == (48, 1)
    assert f"{NAME}, 48 tasks" in shown
    assert f"{NAME}, 48 tasks" in run.report.read_text()
    assert not any(finding["kind"].startswith("retention") for finding in run.summary["diagnosis"])


@pytest.mark.parametrize("continual", [False, True])
def test_a_set_that_fell_is_an_alarm_and_bars_a_promotion(continual):
    run = verigrad.run("own", teach_to_forget(), prefect=False, continual=continual)
    findings = {finding["kind"]: finding for finding in run.summary["diagnosis"]}
    assert run.summary["gain"]["interval"][0] > 0
    assert findings["retention_fell"]["alarm"]
    assert f"{NAME} went from 48 to " in findings["retention_fell"]["evidence"]
    assert "learning" not in findings
    assert "But the model clearly got worse" in run.report.read_text()
    if continual:
        test = read(run.folder / "promotion.json")
        assert (test["outcome"], test["losses"]) == ("refused", [f"the retention set {NAME}"])


def test_a_candidate_is_compared_with_the_policy_that_holds_a_groups_record():
    tickets.append(TICKETS, [tickets.ticket(Random(seed), "shipping") for seed in range(400)])
    verigrad.run("own", {"rounds": 20}, prefect=False, continual=True)
    history, names = (
        read(path := Path("data/continual/own/history.json")),
        [f"the retention set {NAME}", "the category shipping"],
    )
    assert history["events"][0]["record_holders"] == {}
    history["events"][0]["record_holders"] = dict.fromkeys(names, 0)
    path.write_text(json.dumps(history))

    # These outnumber the right ones, under another category, so the loss on shipping does not hang on rounding.
    wrong = [tickets.ticket(Random(seed), "shipping", wrong=True) | {"category": "odd"} for seed in range(1000, 2200)]
    tickets.append(TICKETS, wrong)
    guarded = read(verigrad.run("own", teach_to_forget(), prefect=False, continual=True).folder / "promotion.json")[
        "guarded"
    ]
    assert guarded[f"{names[0]}, against its record"]["incumbent"] == 48
    first, record = (guarded[names[1] + ending] for ending in ("", ", against its record"))
    assert (record["tasks"], record["candidate"]) == (first["tasks"], first["candidate"])
    assert record["incumbent"] != first["incumbent"]


def test_a_retention_question_is_not_trained_on_behind_a_system_message(ticket_model):
    rows = pd.read_csv(TICKETS).to_dict("records")
    turns = [[("system", "route"), ("user", row["question"]), ("assistant", row["answer"])] for row in rows]
    chats = [{"messages": [{"role": role, "content": text} for role, text in each]} for each in turns]
    Path("chats.jsonl").write_text("".join(json.dumps(chat) + "\n" for chat in chats))
    tickets.append(Path("golden.csv"), rows[:100])
    config = config_with(ticket_model, tasks={"sources": ["chats.jsonl"]}, retention={"sources": ["golden.csv"]})
    drawn = {task["question"] for task in task_source(config).take("train", 0, 600)}
    assert drawn < {row["question"] for row in rows[100:]}


def test_rows_that_a_line_trained_on_can_become_a_retention_set():
    first = verigrad.run("own", prefect=False, continual=True)
    pd.read_parquet(first.folder / "rounds/tasks")[["question", "answer"]].to_csv("kept.csv", index=False)
    second = verigrad.run("own", {"retention.sources": "kept.csv"}, prefect=False, continual=True)
    assert second.summary["retention"]["kept.csv"]["final"]["n"] == 6


def test_a_retention_question_is_in_no_split_of_the_training_files(ticket_model):
    golden = pd.read_csv(TICKETS).head(200)
    golden.assign(question=golden.question.str.upper()).to_csv("golden.csv", index=False)
    config = config_with(ticket_model, retention={"sources": ["golden.csv"], "size": 500})
    assert len(retention_sets(config).tasks) == 188
    for split in ("train", "validation", "holdout"):
        drawn = {task["question"] for task in task_source(config).take(split, 0, 600)}
        assert drawn
        assert not drawn & set(golden.question)


def test_the_tasks_of_a_set_do_not_all_have_the_same_solved_examples(ticket_model):
    sets = retention_sets(config_with(ticket_model))
    renderer = Renderer(sets.config, sets.examples, None, None)
    shown = [tuple(renderer.solved_examples(task)) for task in sets.tasks.to_pylist()]
    assert {len(each) for each in shown} == {3}
    assert len(set(shown)) > 40
    assert not {question for each in shown for question, _ in each} & set(sets.tasks["question"].to_pylist())


def test_a_family_is_a_retention_set_with_its_own_verifier_prompt_and_limits(ticket_model):
    retention = {"sources": ["syllogism", NAME], "size": 10, "prompt": {"examples": 1}, "max_new_tokens": 9}
    sets = retention_sets(config_with(ticket_model, retention=retention))
    assert sets.tasks["source"].to_pylist() == ["syllogism"] * 10 + [NAME] * 10
    assert [task["source"] for task in sets.examples] == ["syllogism"] * 4 + [NAME] * 4
    assert [entry.verifiers and entry.verifiers[0].name for entry in sets.config.tasks.entries] == ["auto", None]
    assert sets.config.sampler.max_new_tokens == 9


def test_check_finds_a_set_on_which_nothing_can_be_lost(cli, monkeypatch):
    monkeypatch.setattr("verigrad.text.checks.answers._MOST_GROUPS", 8)
    monkeypatch.setattr("verigrad.text.checks.cost.check_cost", lambda *given: ())
    shown = cli("check", "own", "--set", f"retention.sources=[{NAME}, agreement]").stdout
    assert f"ok      The retention set {NAME} can show a loss." in shown
    assert "PROBLEM The retention set agreement cannot show a loss." in shown


@pytest.mark.parametrize(
    ("sources", "words"),
    [
        (f"[./{TICKETS}]", "among the tasks that the pipeline trains on"),
        ("[missing.csv]", "missing.csv: there is no such file"),
        (f"[{{name: {NAME}, weight: 2}}]", "only scored, so it takes no weight"),
    ],
)
def test_a_set_that_cannot_serve_is_refused_before_anything_is_written(cli, sources, words):
    assert_refused(cli("run", "own", "--no-prefect", "--set", f"retention.sources={sources}"), words)
    assert not Path("data/runs").exists()
