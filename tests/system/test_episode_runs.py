"""Whole runs on episodes: every algorithm, what they store and show, and being killed."""

import contextlib
import copy
import json
import multiprocessing
import random
import re
import time
from pathlib import Path

import psutil
import pytest
from scripted import write_worlds
from tiny import ROOT, VOCABULARY, assert_refused, files_of, make_job, make_model, tiny_settings, write_pipelines

from verigrad.envs.sources.mix import files_of as files_of_tasks
from verigrad.envs.sources.mix import task_source
from verigrad.envs.sources.task_file import key_of_task
from verigrad.experiments.continual.generation import draw_promotion_tasks
from verigrad.store.parquet import read_table, read_whole_table
from verigrad.store.run_folder import RunFolder
from verigrad.text.settings import TextPipeline

WALK = {
    "rounds": 2,
    "tasks": {"sources": ["worlds.py:Walk"]},
    "sampler": {"max_new_tokens": 3, "stop": []},
    "evaluation": {"size": 4, "validation_size": 4, "k": 1},
}


@pytest.fixture(autouse=True)
def _among_worlds(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_worlds()


# It comes first, since the others turn plots off for the rest of the file.
@pytest.mark.slow
def test_a_run_shows_its_episodes_and_replays_them_without_the_environment(cli, model_folder, page):
    write_pipelines(Path(), walk=tiny_settings(model_folder, **WALK))
    ran = cli("run", "walk", "--no-prefect", "--out", "run")
    assert ran.returncode == 0, ran.stderr
    assert "Ran out of turns" in ran.stdout

    shown = cli("inspect", "run", "--limit", 1).stdout
    (row,) = map(json.loads, cli("inspect", "run", "--limit", 1, "--json").stdout.splitlines())
    assert f"{row['turns']} turns" in shown
    assert row["transcript"][1]["content"] in shown
    page.goto(Path("run/report.html").resolve().as_uri())
    assert page.get_by_role("heading", name="Episodes").is_visible()
    assert page.get_by_alt_text("Turns by round", exact=True).is_visible()
    assert "wind" in page.locator("table.samples").first.inner_text()

    Path("calls.log").unlink()
    for stage in ("rollout", "verify", "train", "evaluate"):
        replayed = cli("replay", "run", "--round", 2, "--stage", stage)
        assert "exactly what was stored" in replayed.stdout, replayed.stderr
    assert not Path("calls.log").exists()


@pytest.mark.slow
@pytest.mark.usefixtures("without_plots")
@pytest.mark.parametrize(
    "algorithm",
    [
        *({"name": name} for name in ("dapo", "ppo", "dpo", "sdpo", "gspo", "cispo", "dr-grpo", "maxrl")),
        {"name": "rloo", "beta": 0.1},
        {"name": "grpo", "robustness": True},
    ],
    ids=lambda algorithm: algorithm["name"],
)
def test_every_algorithm_trains_on_episodes(run, algorithm):
    job = run(**WALK | {"rounds": 1, "algorithm": algorithm, "evaluation": WALK["evaluation"] | {"size": 2}})
    metrics = read_whole_table(job.folder, "metrics").to_pylist()[-1]
    assert metrics["updates"] > 0
    assert metrics["grad_norm"] > 0
    assert metrics["mean_turns"] > 2


@pytest.mark.slow
@pytest.mark.usefixtures("without_plots")
def test_supervised_training_takes_accepted_episodes_by_their_ids(run):
    phases = {"play": {"rounds": 1}, "accepted": {"rounds": 1, "algorithm": {"name": "sft", "data": "rollouts"}}}
    folder = run(**WALK | {"phases": phases, "sampler": {"max_new_tokens": 8, "stop": ["e"]}}).folder
    played, trained = (read_table(folder.round_table("batch", n), "batch").to_pylist() for n in (1, 2))
    won = [(row["completion_ids"], row["sampled"]) for row in played if row["shaped_reward"] == 1]
    assert trained
    assert all((row["completion_ids"], row["sampled"]) in won and not all(row["sampled"]) for row in trained)


def train(model_folder, workspace, name):
    import os

    import verigrad.report.run_reports

    os.chdir(workspace)
    verigrad.report.run_reports.draw_curves = lambda *given: []
    job = make_job(model_folder, name, **WALK | {"rounds": 4})
    with job.folder.locked():
        job.run()


@pytest.mark.slow
def test_a_run_with_a_stateful_environment_that_is_killed_ends_on_the_same_bytes(model_folder, tmp_path, monkeypatch):
    # So that each of the runs need not import torch again.
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["torch", "peft", "verigrad.text.stages", "transformers.models.llama.modeling_llama"]
    )

    def begin(name):
        process = context.Process(target=train, args=(model_folder, tmp_path, name))
        process.start()
        while process.is_alive() and not Path(name, "config.json").exists():
            time.sleep(0.01)
        return process

    def finish(name):
        process, started = begin(name), time.monotonic()
        process.join()
        assert process.exitcode == 0
        return files_of(Path(name)), time.monotonic() - started

    expected, seconds = finish("unbroken")
    rng, rounds_at_kill, left = random.Random(0), [], []
    while len(rounds_at_kill) < 10:
        name = f"killed-{rng.randrange(10**9)}"
        process = begin(name)
        process.join(rng.uniform(0, seconds))
        if process.is_alive():
            left += psutil.Process(process.pid).children(recursive=True)
            process.kill()
            process.join()
            rounds_at_kill.append(len(list(Path(name, "rounds/metrics").glob("*.parquet"))))
            assert finish(name)[0] == expected
    assert len(set(rounds_at_kill)) > 1
    assert left
    assert not [each for each in left if each.is_running() and each.status() != psutil.STATUS_ZOMBIE]


@pytest.mark.slow
@pytest.mark.usefixtures("without_plots")
def test_a_textarena_game_trains_through_its_shim(run, tmp_path, tokenizer):
    """The model is made to write guesses such as [7], at random, since a random one would never make a legal move."""
    guesses = [f"[{number}]" for number in range(1, 21)]
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.add_tokens(guesses)
    model = make_model(vocab_size=len(tokenizer), max_position_embeddings=4096)
    # One feature that every token has favours the guesses.
    model.model.embed_tokens.weight.data[:, 0] = 20
    model.lm_head.weight.data[:VOCABULARY, 0] = -2
    model.lm_head.weight.data[VOCABULARY:, 0] = 2
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "guesser")
    game = {"sources": [f"{ROOT}/examples/environments/guess_the_number.py:GuessTheNumber"]}
    settings = {"model": {"name": "guesser"}, "tasks": game, "sampler": {"max_new_tokens": 1, "stop": []}}
    job = run(**WALK | settings | {"algorithm": {"group_size": 8}})
    played = read_whole_table(job.folder, "rollouts").to_pylist()
    assert any("higher" in row["transcript"] and row["turns"] > 2 for row in played)
    assert any(read_whole_table(job.folder, "verdicts")["correct"].to_pylist())
    assert all(row["grad_norm"] > 0 for row in read_whole_table(job.folder, "metrics").to_pylist()[1:])


RIDDLES = {
    "rounds": 1,
    "tasks": {"sources": ["rows.jsonl"]},
    "episodes": {"environment": "worlds.py:Riddle"},
    "training": {"max_rounds_without_signal": 9},
    "evaluation": WALK["evaluation"],
    "promotion": {"size": 4},
}


def write_rows():
    Path("rows.jsonl").write_text("".join(json.dumps({"question": f"Row {n}. "}) + "\n" for n in range(80)))


def test_a_promotion_test_opens_each_row_once_and_a_line_knows_the_rows_that_it_trained_on(model_folder):
    write_rows()
    config = TextPipeline.model_validate(tiny_settings(model_folder, **RIDDLES))
    file, test = files_of_tasks(config)["rows.jsonl"], draw_promotion_tasks(config)
    assert test.extra
    assert all("Riddle" in task["question"] for task in test.tasks)
    assert len({task["id"] for task in test.tasks}) == len(test.tasks)
    assert all(key_of_task(task) in file.keys[file.splits == 0] for task in task_source(config).take("train", 0, 9))


@pytest.mark.slow
@pytest.mark.usefixtures("without_plots")
def test_an_agent_is_promoted_exported_with_its_prompt_and_scored_with_other_episodes(cli, model_folder, capsys):
    write_rows()
    write_pipelines(Path(), riddles=tiny_settings(model_folder, **RIDDLES))
    ran = cli("run", "riddles", "--no-prefect", "--continual")
    assert ran.returncode == 0, ran.stderr
    run = "data/continual/riddles/0001"

    assert cli("export", run, "merged").returncode == 0
    assert "submit(answer: str)" in json.loads(Path("merged/prompt.json").read_text())["text"]
    with contextlib.chdir("merged"):
        exec(re.search("```python\n(.*)```", Path("README.md").read_text(), re.DOTALL)[1], {})
    scored = read_whole_table(RunFolder(Path(run)), "evaluation").to_pylist()
    assert capsys.readouterr().out == next(row for row in scored if row["round"] == 1)["completion"] + "\n"

    assert cli("evaluate", run, "--set", "episodes.environment=worlds.py:Desk").returncode == 0
    assert_refused(cli("evaluate", run, "--set", "episodes.examples=none.jsonl"), "none.jsonl")


@pytest.mark.slow
@pytest.mark.usefixtures("without_plots")
def test_an_environment_that_made_a_runs_tasks_can_be_replaced_to_score_it(run, cli):
    folder = run(**RIDDLES | {"tasks": {}}).folder
    Path("other.py").write_text("from worlds import Riddle\nclass Easy(Riddle):\n    def get_reward(self): return 1")
    scored = cli("evaluate", folder.path, "--set", "episodes.environment=other.py:Easy")
    assert scored.returncode == 0, scored.stderr
    assert json.loads(scored.stdout)["accuracy"] == 1


def test_the_tasks_of_an_environment_are_printed_without_its_bookkeeping(cli):
    (task,) = map(json.loads, cli("tasks", "worlds.py:Walk", "--count", 1).stdout.splitlines())
    assert set(task) == {"id", "question", "answer", "category", "difficulty"}
