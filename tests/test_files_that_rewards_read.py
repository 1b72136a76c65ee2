"""A result never mixes two versions of a file that its reward reads."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from test_resume import as_dvc_does
from tiny import counting_rollouts, files_of

from verigrad.config.reward import VerifierEntry
from verigrad.errors import InputError, RunError
from verigrad.loop.files_read import FilesRead
from verigrad.rewards.guarded import Guarded
from verigrad.rewards.protocol import Calling
from verigrad.stages import Stages
from verigrad.store.files import read_json
from verigrad.store.parquet import read_table
from verigrad.store.side_inputs import has_changed_inputs
from verigrad.user_code.file_use import listening
from verigrad.verifiers.verdict import Answer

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
        reward = Guarded(VerifierEntry(name="reward.py:reward", options={"table": "option.parquet"}), 60, 1)
        assert reward({"question": "?"}, [Answer("text")], Calling()).scores[0].value == 1
    read = ["answers.sqlite", "at_call.txt", "check.sh", "named.parquet", "option.parquet"]
    assert list(files.with_earlier({})) == read


def test_an_edit_blocks_a_resume_and_the_rewards_own_cache_does_not(run):
    folder = run(rounds=1, **SETTINGS).folder
    before = files_of(folder.path)
    assert not has_changed_inputs(folder)
    Path("letter.txt").write_text("a")
    assert has_changed_inputs(folder)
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
        return Stages().roll_out(runtime, tasks)

    with pytest.raises(RunError, match=r"letter\.txt: has changed during the run"):
        as_dvc_does(model_folder, tmp_path / "run", Stages(roll_out=roll_out), rounds=2, **SETTINGS)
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
    summary = read_json(run(stages=Stages(train=None), rounds=1, **SETTINGS).folder.summary)
    assert [summary[name]["accuracy"] for name in ("baseline", "final", "best")] == [0, 0, 0]
