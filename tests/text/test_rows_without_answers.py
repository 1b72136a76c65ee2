"""A file may lack some of its answers. What becomes of those rows depends on the verifiers and on the algorithm."""

import json
from pathlib import Path

import pytest
from tiny import assert_refused, tiny_settings, write_pipelines

from verigrad.store.parquet import read_table, read_whole_table
from verigrad.store.run_folder import RunFolder

pytestmark = pytest.mark.usefixtures("among_own_tasks")

OWN = "mine.py:has_an_e"
SPLITS = ["train"] * 16 + ["validation"] * 4 + ["test"] * 4


def with_answers_in(rows, verifiers=OWN):
    lines = (f"Q{n},{f'e{n}' if n in rows else ''},e,{split}\n" for n, split in enumerate(SPLITS))
    Path("some.csv").write_text("".join(["question,answer,letter,split\n", *lines]))
    return {"tasks": {"sources": "some.csv"}, "reward": {"verifiers": verifiers}}


def questions(table):
    return sorted(int(question[1:]) for question in table["question"].to_pylist())


def test_supervised_training_goes_through_the_rows_that_have_an_answer(run):
    phases = {"taught": {"rounds": 4, "algorithm": {"name": "sft"}}, "sampled": {"rounds": 4}}
    settings = with_answers_in(range(0, 24, 2))
    folder = run(**settings, phases=phases).folder
    tasks = read_whole_table(folder, "tasks")
    assert questions(tasks[:8]) == questions(tasks[8:16]) == list(range(0, 16, 2))
    assert questions(tasks[16:]) == list(range(16))
    assert questions(read_table(folder.split("holdout"), "split")) == [20, 21, 22, 23]


def test_supervised_training_is_refused_if_no_training_row_has_an_answer(cli, model_folder):
    write_pipelines(Path(), own=tiny_settings(model_folder, **with_answers_in([20]), algorithm={"name": "sft"}))
    assert_refused(cli("run", "own", "--no-prefect"), "some.csv: no training row has an answer")


def test_dvc_draws_the_splits_again_for_a_verifier_that_needs_answers(cli, model_folder):
    folder, found = RunFolder(Path("data/experiments/own")), []
    for verifier in (OWN, "mine.py:generous", "exact"):
        write_pipelines(Path(), own=tiny_settings(model_folder, **with_answers_in(range(0, 24, 2), verifier)))
        assert cli("step", "plan").returncode == cli("step", "tasks").returncode == 0
        found.append((folder.plan("tasks").read_bytes(), questions(read_table(folder.split("holdout"), "split"))))
    plans, holdouts = zip(*found, strict=True)
    assert holdouts == ([20, 21, 22, 23], [20, 21, 22, 23], [20, 22])
    # The only file that DVC watches for that stage.
    assert plans[0] == plans[1] != plans[2]


def test_arms_that_would_be_scored_on_other_rows_are_refused(cli, model_folder):
    decider = {"name": "mine.py:substring", "decides": True}
    arms = {"alone": None, "helped": {"reward": {"verifiers": [decider, {"name": "exact", "weight": 0.1}]}}}
    pipelines = {"own": tiny_settings(model_folder, **with_answers_in(range(1, 23), [decider]))}
    comparisons = {"both": {"extends": "own", "samples": 16, "arms": arms}}
    Path("pipelines.yaml").write_text(json.dumps({"pipelines": pipelines, "comparisons": comparisons}))
    assert_refused(cli("compare", "both", "--no-prefect"), "only one of the arms alone and helped", "without an answer")
