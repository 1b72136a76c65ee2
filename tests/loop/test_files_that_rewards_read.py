"""A result never mixes two versions of a file that its reward reads."""

import os
import shutil
import sqlite3
import threading
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from runs import as_dvc_does
from tiny import counting_rollouts, files_of

from verigrad.config.text_settings import VerifierEntry
from verigrad.envs.rewards.protocol import Calling
from verigrad.envs.rewards.verifier_process import VerifierProcess
from verigrad.problems.verifiers.verdict import Answer
from verigrad.store.files import read_json
from verigrad.store.parquet import read_table
from verigrad.store.side_inputs import FilesRead, changed_inputs, refuse_edited, side_inputs_of_rounds
from verigrad.text.stages import TEXT_STAGES
from verigrad.util.errors import InputError, RunError
from verigrad.util.user_code.file_use import listening

SETTINGS = {
    "reward": {"verifiers": "reward.py:reward"},
    "evaluation": {"size": 2, "validation_size": 2, "k": 1, "every": 1},
}
REWARD = """
from pathlib import Path

LETTER = Path("letter.txt").read_text()

def reward(completion):
    cache = Path("cache.txt")
    cache.write_text((cache.read_text() if cache.exists() else "") + ".")
    return {"score": float(LETTER in completion), "correct": LETTER in completion}
"""
EVERY_WAY = """
import json, os, sqlite3, subprocess, tempfile
import pyarrow.parquet as pq

async def reward(completion, table):
    open("at_call.txt").read(), open(".env").read(), open("/proc/self/status").read()
    pq.read_table("named.parquet"), pq.read_table(table)
    sqlite3.connect("file:answers.sqlite?mode=ro", uri=True).execute("select * from t")
    subprocess.run(["sh", "check.sh"])
    open("verdict.txt").read()
    with sqlite3.connect("cache.sqlite") as cache:
        cache.execute("insert into t values (1)")
    open("swapped.json").read()
    with tempfile.NamedTemporaryFile(dir=".", delete=False) as new:
        os.replace(new.name, "swapped.json")
    print(completion, file=open("calls.log", "a"))
    return 1
"""
# It waits in the middle of a call, for as long as the test takes to edit a file.
WAITING = """
import os, sqlite3, subprocess
{start}

def reward(completion):
    {call}
    if completion == "wait":
        open(".pause").read()
    return 1
"""
DOWNLOAD = 'if not os.path.exists("key.csv"): open("key.csv", "w").write("e")'
CACHING = """
import hashlib, pathlib

def reward(completion):
    entry = pathlib.Path("cache", hashlib.md5(completion.encode()).hexdigest())
    if not entry.exists():
        entry.parent.mkdir(exist_ok=True)
        entry.write_text("1" if "e" in completion else "0")
    return entry.read_text() == "1"
"""


def load_reward():
    process = VerifierProcess(VerifierEntry(name="reward.py:reward"), 60, 1)
    return lambda completion: process({"question": "?"}, [Answer(completion)], Calling()).scores[0].value


def add_row(name):
    with closing(sqlite3.connect(name)) as database, database:
        database.execute("create table if not exists t (a)")
        database.execute("insert into t values (1)")


@pytest.fixture(autouse=True)
def _workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("reward.py").write_text(REWARD)
    Path("letter.txt").write_text("e")


def test_what_a_reward_reads_is_told_from_what_it_writes():
    Path("reward.py").write_text(EVERY_WAY)
    Path("check.sh").write_text("date > verdict.txt")
    for name in ("at_call.txt", ".env", "swapped.json"):
        Path(name).write_text("1")
    for name in ("named.parquet", "option.parquet"):
        pq.write_table(pa.table({"a": [1]}), name)
    for name in ("answers.sqlite", "cache.sqlite"):
        with closing(sqlite3.connect(name)) as database:
            database.execute("create table t (a)")
    files = FilesRead(["reward.py"])
    with listening(files.note):
        reward = VerifierProcess(VerifierEntry(name="reward.py:reward", options={"table": "option.parquet"}), 60, 1)
        assert reward({"question": "?"}, [Answer("text")], Calling()).scores[0].value == 1
    read = ["answers.sqlite", "at_call.txt", "check.sh", "named.parquet", "option.parquet"]
    assert list(files.with_earlier({})) == read


@pytest.mark.parametrize(
    ("name", "start", "call"),
    [
        ("table.csv", "", 'open("table.csv").read()'),
        ("table.csv", 'UNSEEN = "table.csv"', "pass"),
        ("table.csv", "", 'subprocess.run(["true", "table.csv"])'),
        ("table.db", 'DB = sqlite3.connect("table.db")', 'DB.execute("select * from t").fetchall()'),
        ("key.csv", DOWNLOAD, 'open("key.csv").read()'),
    ],
)
def test_an_edit_in_the_middle_of_a_call_is_not_taken_for_the_rewards_own(name, start, call):
    def edit():
        with Path(".pause").open("w"):
            add_row(name) if name == "table.db" else Path(name).write_text("edited")
            os.utime(name, ns=(2**62, 2**62))

    Path("reward.py").write_text(WAITING.format(start=start, call=call))
    Path("table.csv").write_text("e")
    add_row("table.db")
    os.mkfifo(".pause")
    files = FilesRead(["reward.py"])
    with listening(files.note):
        reward = load_reward()
        reward("go")
        refuse_edited(files.with_earlier({}), files.own_with_earlier({}))
        threading.Thread(target=edit, daemon=True).start()
        assert reward("wait") == 1
    with pytest.raises(RunError, match=f"{name}: has changed during the run"):
        refuse_edited(files.with_earlier({}), files.own_with_earlier({}))


@pytest.mark.parametrize(
    ("start", "call"),
    [
        ('DB = sqlite3.connect("cache.db")', 'DB.execute("insert into t values (2)"); DB.commit()'),
        ('LOG = open("letter.txt", "a", buffering=1)', 'print(1, file=LOG); open("letter.txt").read()'),
        ("", 'os.system("echo 1 >> letter.txt"); open("letter.txt").read()'),
        ("import pyarrow as pa, pyarrow.parquet as pq", 'pq.write_table(pa.table({"a": [completion]}), "a.parquet")'),
    ],
)
def test_a_file_that_the_reward_goes_on_writing_is_no_input(start, call):
    Path("reward.py").write_text(WAITING.format(start=start, call=call))
    add_row("cache.db")
    for process in "ab":
        files = FilesRead(["reward.py"])
        with listening(files.note):
            reward = load_reward()
            assert [reward(f"{process}{number}") for number in range(20)] == [1] * 20
        assert files.with_earlier({}) == {}
        refuse_edited({}, files.own_with_earlier({}))


def test_a_download_may_be_deleted_but_not_edited(run):
    call = 'return open("key.csv").read() in completion'
    Path("reward.py").write_text(WAITING.format(start=DOWNLOAD, call=call))
    folder = run(rounds=1, **SETTINGS).folder
    Path("key.csv").write_text("a")
    with pytest.raises(InputError, match=r"trained with another key\.csv"):
        run(rounds=2, **SETTINGS)
    Path("key.csv").unlink()
    assert not changed_inputs(folder)


@pytest.mark.slow
def test_a_cache_that_another_command_filled_is_no_input(run, cli):
    Path("reward.py").write_text(CACHING)
    Path("pipelines.yaml").write_text("pipelines: {}")
    Path("rows.jsonl").write_text('{"question": "?", "completion": "yes"}')
    assert cli("score", "rows.jsonl", "--verifier", "reward.py:reward").returncode == 0
    files = FilesRead(["reward.py"])
    with listening(files.note):
        assert load_reward()("yes") == 1
    assert files.with_earlier({}) == {}
    folder = run(rounds=1, **SETTINGS).folder
    shutil.rmtree("cache")
    run(rounds=2, **SETTINGS)
    assert side_inputs_of_rounds(folder).files == {}


def test_a_finished_run_stands_without_its_file_but_gains_no_round_or_score(run):
    folder = run(rounds=1, **SETTINGS).folder
    before = files_of(folder.path)
    Path("letter.txt").unlink()
    assert not changed_inputs(folder)
    assert files_of(run(rounds=1, **SETTINGS).folder.path) == before
    with pytest.raises(InputError, match=r"trained with letter\.txt, which is missing"):
        run(rounds=2, **SETTINGS)
    folder.trained.unlink()
    with pytest.raises(InputError, match=r"letter\.txt"):
        run(rounds=1, **SETTINGS)


def test_an_edit_blocks_a_resume_and_the_rewards_own_cache_does_not(run):
    folder = run(rounds=1, **SETTINGS).folder
    before = files_of(folder.path)
    assert not changed_inputs(folder)
    Path("letter.txt").write_text("a")
    assert changed_inputs(folder)
    with pytest.raises(InputError, match=r"trained with another letter\.txt"):
        run(rounds=2, **SETTINGS)
    assert files_of(folder.path) == before
    Path("letter.txt").write_text("e")
    Path("cache.txt").write_text("Anything.")
    run(rounds=2, **SETTINGS)
    assert files_of(folder.path) == files_of(run("unbroken", rounds=2, **SETTINGS).folder.path)


@pytest.mark.slow
def test_an_edit_during_a_run_stops_it_and_the_stored_rounds_come_back_with_the_file(model_folder, tmp_path):
    def roll_out(runtime, tasks):
        if tasks["round"][0].as_py() == 2:
            Path("letter.txt").write_text("a")
        return TEXT_STAGES.roll_out(runtime, tasks)

    with pytest.raises(RunError, match=r"letter\.txt: has changed during the run"):
        as_dvc_does(model_folder, tmp_path / "run", replace(TEXT_STAGES, roll_out=roll_out), rounds=2, **SETTINGS)
    for letter, expected in [("a", [1, 2]), ("e", [2]), ("a", [])]:
        Path("letter.txt").write_text(letter)
        rolled_out = []
        as_dvc_does(model_folder, tmp_path / "run", counting_rollouts(rolled_out), rounds=2, **SETTINGS)
        assert rolled_out == expected


@pytest.mark.slow
def test_an_edit_to_a_file_that_only_the_holdout_needs_scores_it_again(run):
    holdout = read_table(run("drawn", rounds=1, **SETTINGS).folder.split("holdout"), "split")
    Path("key.txt").write_text("1")
    is_held_out = f"question in {holdout['question'].to_pylist()!r}"
    Path("reward.py").write_text(
        f"def reward(completion, question):\n"
        f"    return open('key.txt').read() == '1' if {is_held_out} else 'e' in completion\n"
    )
    assert read_json(run(rounds=1, **SETTINGS).folder.summary)["final"]["accuracy"] == 1
    Path("key.txt").write_text("0")
    summary = read_json(run(stages=replace(TEXT_STAGES, train=None), rounds=1, **SETTINGS).folder.summary)
    assert [summary[name]["accuracy"] for name in ("baseline", "final", "best")] == [0, 0, 0]
