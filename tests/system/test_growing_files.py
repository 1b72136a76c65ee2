"""A line of generations on a file that grows, with a tiny model that really learns and forgets."""

import json
import os
import shutil
from collections import Counter
from pathlib import Path
from random import Random

import pandas as pd
import pytest
import tickets
from runs import in_round, interrupt, read
from tiny import adapter_bytes, assert_refused, files_of, write_pipelines
from workspaces import dvc, git

import verigrad
from verigrad.experiments.continual.gate import Decision
from verigrad.experiments.continual.generation import draw_promotion_tasks
from verigrad.experiments.continual.line import History
from verigrad.experiments.plans import make_plan
from verigrad.loop.job import Job
from verigrad.store.run_folder import RunFolder
from verigrad.text.settings import TextPipeline
from verigrad.text.stages import TEXT_STAGES

pytestmark = pytest.mark.usefixtures("without_plots")

LINE, FILE = Path("data/continual/line"), Path("data/inputs/tickets.csv")
QUICK = {"rounds": 1, "evaluation.k": 1, "evaluation.validation_size": 8}


def rows(count, category="billing", *, wrong=False, seed=0):
    rng = Random(f"{count} {category} {seed}")
    return [tickets.ticket(rng, category, wrong=wrong) for _ in range(count)]


def night(*added, **overrides):
    tickets.append(FILE, [row for each in added for row in each])
    return verigrad.run("line", QUICK | overrides, prefect=False, continual=True)


def outcomes():
    return [event.outcome for event in History(LINE).events()]


def questions(run, table="rounds/tasks"):
    return pd.read_parquet(run.folder / table).question.tolist()


def write_line(root, model, **changes):
    write_pipelines(root, line=tickets.settings(model, retention={}, **changes))


@pytest.fixture(scope="module")
def first_night(tmp_path_factory, ticket_model):
    """A thousand rows, and the default sizes."""
    root = tmp_path_factory.mktemp("growing")
    write_line(root, ticket_model)
    tickets.append(root / FILE, rows(1000))
    verigrad.run("line", workspace=root, prefect=False, continual=True)
    return root


@pytest.fixture
def line(first_night, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(first_night, tmp_path / "workspace", symlinks=True))


@pytest.fixture
def new_line(tmp_path, ticket_model, monkeypatch):
    write_line(tmp_path, ticket_model)
    monkeypatch.chdir(tmp_path)


def test_a_file_of_a_thousand_rows_is_enough_for_the_default_sizes(line):
    assert outcomes() == ["promoted"]


def test_a_night_trains_on_the_new_rows_and_rehearses_the_old(line):
    new = rows(50, "shipping")
    run = night(new, rounds=6)
    drawn = pd.read_parquet(run.folder / "rounds/tasks")
    assert drawn.groupby("round").category.value_counts().tolist() == [4] * 12
    assert drawn.query("category == 'shipping'").question.is_unique
    held_back = {*questions(run, "splits/promotion.parquet"), *questions(run, "splits/holdout.parquet")}
    assert not set(drawn.question) & {*held_back, *questions(run, "splits/examples.parquet")}


def test_a_handful_of_new_rows_is_not_drawn_again_and_again(line):
    drawn = Counter(questions(night(new := rows(3, "shipping"), rounds=8)))
    assert 4 <= max(drawn[row["question"]] for row in new) <= 6


def test_rehearsal_gives_a_small_category_more_than_its_share(line):
    night(rows(60, "shipping"), **{"promotion.size": 2})
    run = night(rows(1), **{"training.prompts_per_round": 200, "algorithm.group_size": 2})
    assert 0.12 < pd.read_parquet(run.folder / "rounds/tasks").category.eq("shipping").mean() < 0.3


def test_a_mended_row_is_new_and_a_mended_example_reaches_the_prompt(line):
    table, example = pd.read_csv(FILE), pd.read_parquet(LINE / "0001/splits/examples.parquet").question[0]
    trained = pd.read_parquet(LINE / "0001/rounds/tasks").question[0]
    table.loc[table.question.isin([example, trained]), "answer"] = "mended"
    table.to_csv(FILE, index=False)
    run = night()
    assert questions(run).count(trained) == 4
    assert pd.read_parquet(run.folder / "splits/examples.parquet").answer[0] == "mended"


def test_a_line_keeps_its_examples_and_compares_policies_on_the_same_rows(line, cli):
    run = night(rows(4000, "shipping"))
    assert (
        questions(run, "splits/examples.parquet")
        == pd.read_parquet(LINE / "0001/splits/examples.parquet").question.tolist()
    )
    counts = History(LINE).events()[-1].holdout
    assert (counts.tasks, counts.incumbent) == (300, round(300 * run.summary["baseline"]["accuracy"]))
    assert counts.starting < counts.incumbent
    assert f"{counts.incumbent} to {counts.candidate} of 300" in cli("history", "line").stdout


def test_a_model_that_forgets_a_category_for_a_flood_is_refused(line):
    # The flood has the first category's topics, and sends each to another team.
    flood = [row | {"category": "flood"} for row in rows(4000, wrong=True)]
    run = night(flood, rounds=20, **{"tasks.rehearsal": 0})
    test = read(run.folder / "promotion.json")
    assert test["gain"]["interval"][0] > 0
    assert (test["outcome"], test["losses"][0]) == ("refused", "the category billing")
    assert test["guarded"]["the category billing"]["tasks"] >= 50
    kinds = {finding["kind"]: finding["alarm"] for finding in run.summary["diagnosis"]}
    assert kinds["category_fell"]
    assert "learning" not in kinds
    assert History(LINE).promoted.resolve() == (LINE / "0001/adapter").resolve()


def test_a_flood_of_wrong_labels_cannot_outvote_the_earlier_rows(line):
    test = read(night(rows(4000, wrong=True), rounds=20, **{"tasks.rehearsal": 0}).folder / "promotion.json")
    assert test["gain"]["interval"][0] > 0
    assert test["losses"] == ["the earlier tasks"]


def test_a_minority_of_wrong_labels_cannot_outvote_them_either(line):
    topics = ("credit", "balance", "overdraft")
    wrong = [row for row in rows(3600, wrong=True) if row["question"].endswith(topics)]
    test = read(night(wrong, rounds=20).folder / "promotion.json")
    assert test["gain"]["interval"][0] > 0
    assert test["losses"] == ["the earlier tasks"]


def test_the_first_tasks_are_guarded_after_later_promotions(line, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("verigrad.experiments.continual.promotion.decide", lambda *given: Decision("promoted", []))
        night(rows(400))
    guarded = read(night(rows(200)).folder / "promotion.json")["guarded"]
    tests = [len(pd.read_parquet(LINE / name / "splits/promotion.parquet")) for name in ("0001", "0002")]
    assert [guarded[f"the {age} tasks"]["tasks"] for age in ("first", "earlier")] == tests


def test_a_line_waits_for_a_source_whose_rows_are_all_solved_examples(line):
    tickets.append(Path("few.csv"), rows(2, "shipping"))
    assert "leave no row to train on" in night(**{"tasks.sources": [str(FILE), "few.csv"]}).summary["message"]


def test_the_examples_outlast_a_new_name_and_prompt_shows_them(line, cli):
    tickets.append(FILE, rows(4000, "shipping"))
    FILE.rename("renamed.csv")
    shown = cli("prompt", "line", "--continual", "--count", 1, "--set", "tasks.sources=renamed.csv").stdout
    assert all(question in shown for question in pd.read_parquet(LINE / "0001/splits/examples.parquet").question)


def test_a_rare_category_is_tested_on_fifty_tasks(new_line, ticket_model):
    tickets.append(FILE, rows(8000) + rows(600, "shipping") + rows(80, "accounts"))
    evidence = draw_promotion_tasks(TextPipeline.model_validate(tickets.settings(ticket_model, retention={})))
    counts = Counter(task["category"] for task in evidence.tasks)
    assert (len(evidence.sample), counts["shipping"]) == (300, 50)
    assert 5 <= counts["accounts"] <= 20
    assert len({task["id"] for task in evidence.tasks}) == len(evidence.tasks)


def test_a_night_with_nothing_new_says_so_and_ends_well(line, cli):
    before = files_of(LINE / "0001")
    # A row that is there already is nothing new.
    tickets.append(FILE, rows(1000)[:1])
    for _ in range(2):
        result = cli("run", "line", "--continual", "--no-prefect")
        assert (result.returncode, result.stdout.count("No row or setting has changed since generation 1")) == (0, 1)
    assert outcomes() == ["promoted", "skipped"]
    assert not (LINE / "0002").exists()
    assert files_of(LINE / "0001") == before
    assert night().folder.name == "0002"


@pytest.mark.parametrize(("count", "words"), [(0, "has no rows"), (1, "too few rows"), (100, "a decision needs 20")])
def test_a_line_waits_for_enough_rows(new_line, cli, count, words):
    run = night(rows(count))
    assert run.summary["status"] == "skipped"
    assert words in run.summary["message"]
    assert "snapshot" not in run.summary["message"]
    checked = cli("check", "line", "--continual")
    assert (checked.returncode, words in checked.stdout) == (0, True)
    assert night(rows(300)).folder.name == "0001"


def test_check_tries_the_next_generation_of_a_scheduled_pipeline_and_writes_nothing(line, cli, monkeypatch):
    monkeypatch.setattr("verigrad.text.checks.answers._MOST_GROUPS", 8)
    monkeypatch.setattr("verigrad.text.checks.cost.check_cost", lambda *given: ())
    tickets.append(FILE, rows(40, "shipping"))
    before = files_of(Path())
    shown = cli("check", "line", "--set", "schedule.interval=1d").stdout
    assert "Generation 2 would train from generation 1." in shown
    assert "new training rows" in shown
    assert "under 50 test tasks: shipping (" in shown
    assert files_of(Path()) == before
    impossible = cli("check", "line", "--continual", "--set", "promotion.size=5")
    assert (impossible.returncode, "PROBLEM The promotion test cannot be passed" in impossible.stdout) == (1, True)


def test_a_fault_in_a_new_row_names_the_users_own_file(line, cli):
    with FILE.open("a") as file:
        file.write(",red,billing\n")
    assert_refused(cli("run", "line", "--continual", "--no-prefect"), f"Error: {FILE}:1002")
    assert not (LINE / "0002").exists()


@pytest.mark.parametrize(("age", "is_read"), [(0, False), (3600, True)])
def test_a_row_that_is_still_being_written_waits(line, age, is_read):
    tickets.append(FILE, rows(10, "shipping"))
    with FILE.open("a") as file:
        file.write("please help van,gre")
    os.utime(FILE, (changed := FILE.stat().st_mtime - age, changed))
    copy = verigrad.run("line", QUICK, prefect=False, continual=True).folder / "snapshot/0/tickets.csv"
    assert copy.read_text().endswith("van,gre") == is_read
    assert len(pd.read_csv(copy)) == 1010 + is_read


@pytest.mark.parametrize("ending", ['"please\nhelp van",green,shipping', '"please\nhel'])
def test_a_row_of_several_lines_waits_whole(line, ending):
    with FILE.open("a") as file:
        file.write(ending)
    assert verigrad.run("line", prefect=False, continual=True).summary["status"] == "skipped"


def test_rows_that_are_appended_during_a_run_wait_and_the_generation_is_recorded(line, monkeypatch):
    git(Path(), "init")
    dvc(Path(), "init")
    tickets.append(FILE, rows(50, "shipping"))
    as_it_was = FILE.read_bytes()
    monkeypatch.setattr("verigrad.loop.job.with_progress", in_round(1, lambda: tickets.append(FILE, rows(50))))
    run = night(rounds=2)
    assert (run.folder / "snapshot/0/tickets.csv").read_bytes() == as_it_was != FILE.read_bytes()
    assert sorted(path.name for path in LINE.glob("*.dvc")) == ["0001.dvc", "0002.dvc"]
    assert "safetensors" not in git(Path(), "status", "--short", "--untracked-files=all")


def test_a_killed_generation_goes_on_with_its_snapshot_and_stays_out_of_git(line, tmp_path, monkeypatch):
    tickets.append(FILE, rows(50, "shipping"))
    other = shutil.copytree(Path(), tmp_path / "unbroken", symlinks=True)
    unbroken = verigrad.run("line", QUICK | {"rounds": 2}, workspace=other, prefect=False, continual=True)
    with monkeypatch.context() as patch:
        patch.setattr("verigrad.loop.job.with_progress", in_round(1, interrupt))
        with pytest.raises(KeyboardInterrupt):
            night(rounds=2)
    git(Path(), "init")
    assert "0002" not in git(Path(), "status", "--short", "--untracked-files=all")
    assert files_of(night(rows(50), rounds=2).folder) == files_of(unbroken.folder)


def test_a_row_that_was_trained_on_is_never_scored_after_the_shares_change(line):
    trained = set(pd.read_parquet(LINE / "0001/rounds/tasks").question)
    source = json.dumps([{"name": str(FILE), "holdout_share": 0.3, "validation_share": 0.3}])
    run = verigrad.run("line", ["rounds=1", f"tasks.sources={source}"], prefect=False, continual=True)
    scored = {*questions(run, "splits/holdout.parquet"), *questions(run, "splits/promotion.parquet")}
    assert len(scored) > 400
    assert not scored & trained


def test_pairs_are_read_from_the_snapshot_too(line):
    pairs = [{"prompt": row["question"], "chosen": row["answer"], "rejected": "moo"} for row in rows(20, "shipping")]
    Path("pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    run = night(**{"algorithm.name": "dpo", "algorithm.pairs": "pairs.jsonl"})
    assert read(run.folder / "config.json")["config"]["algorithm"]["pairs"] == f"{LINE}/0002/snapshot/1/pairs.jsonl"
    assert set(questions(run)) <= {pair["prompt"] for pair in pairs}


def test_a_generation_can_be_made_again_from_its_snapshot_alone(line):
    run = night(rows(50, "shipping"), rounds=2)
    FILE.unlink()
    config = TextPipeline.model_validate(read(run.folder / "config.json")["config"])
    job = Job(make_plan("again", config), RunFolder(Path("again")), TEXT_STAGES)
    with job.folder.locked():
        job.run()
    assert adapter_bytes(job) == (run.adapter / "adapter_model.safetensors").read_bytes()


def test_the_incumbent_is_evaluated_on_its_snapshot_and_exported_without_a_path(line, cli, tmp_path):
    FILE.unlink()
    scores = json.loads(cli("evaluate", LINE / "promoted").stdout)
    assert scores["accuracy"] == History(LINE).events()[0].holdout_accuracy
    assert cli("export", LINE / "promoted", tmp_path / "export").returncode == 0
    published = "".join(path.read_text() for path in (tmp_path / "export").iterdir() if path.suffix in (".json", ".md"))
    assert "tickets.csv" in published
    assert "data/" not in published
