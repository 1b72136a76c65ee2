"""Plant keys in every way that a user can give one, and search all that verigrad writes for them."""

import json
import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from environments import control_settings
from judging import write_rows
from tiny import BY_LENGTH, ROOT, assert_refused, command, tiny_settings, write_pipelines
from workspaces import ACTIVATED, EXPERIMENT

import verigrad
from verigrad.experiments.arms import Arms
from verigrad.experiments.workspace import Workspace

# No two are alike, and none has a shape that gives it away.
KEYS = {way: f"Planted-{way}-7" for way in ("literal", "header", "password", "query", "named", "read", "override")}
JUDGE = """
import os

def judge(completion, answer, api_key, client, url, named, max_tokens):
    keys = [api_key, client["headers"]["Authorization"][6:], url.split(":")[2].split("@")[0], url.split("=")[1]]
    keys += [named, os.environ["OWN_TOKEN"]]
    assert sum(str(key).startswith("Planted") for key in keys) >= 5 and api_key.startswith("Planted")
    said = f"{url} was asked with {' '.join(map(str, keys))}"
    print(said)
    if os.environ.get("JUDGE_IS_DOWN"):
        raise ConnectionRefusedError(said)
    if completion != answer and len(completion) % 3 == 0:
        raise ValueError(said)
    return completion == answer, said
"""


def judged_with(api_key):
    options = {
        "api_key": api_key,
        "client": {"headers": {"Authorization": f"Token {KEYS['header']}"}},
        "url": f"https://me:{KEYS['password']}@judge.invalid/v1?key={KEYS['query']}",
        "named": {"env": "JUDGE_KEY"},
        "max_tokens": 4096,
    }
    return [{"name": "data/inputs/judge.py:judge", "options": options}]


def settings_with(model_folder, verifiers):
    reward = {"verifiers": verifiers, "retry_seconds": 0}
    return tiny_settings(
        model_folder, **BY_LENGTH, rounds=1, tasks={"sources": "data/inputs/sums.jsonl"}, reward=reward
    )


@pytest.fixture
def root(tmp_path, monkeypatch):
    (root := tmp_path / "workspace").joinpath("data/inputs").mkdir(parents=True)
    monkeypatch.chdir(root)
    Path("data/inputs/judge.py").write_text(JUDGE)
    write_rows(
        [{"question": f"What is {n} plus 6?", "answer": str(n + 6)} for n in range(99)], "data/inputs/sums.jsonl"
    )
    own = {"JUDGE_KEY": KEYS["named"], "OWN_TOKEN": KEYS["read"], "PREFECT_HOME": str(tmp_path / "prefect")}
    for name, value in (own | ACTIVATED | {"DVC_SITE_CACHE_DIR": str(tmp_path / "dvc")}).items():
        monkeypatch.setenv(name, value)
    return root


def text_of(file):
    """Its bytes, and what they decode to if it is a Parquet file or a database. DVC's cache has no suffixes."""
    content = file.read_bytes()
    text = content.decode(errors="replace")
    if content.startswith(b"PAR1"):
        return text + str(pq.read_table(file).to_pylist())
    if content.startswith(b"SQLite"):
        with closing(sqlite3.connect(file)) as database:
            return text + "".join(database.iterdump())
    return text


def texts_in(folder):
    files = (file for file in sorted(folder.rglob("*")) if file.is_file() and file.name != "pipelines.yaml")
    return {str(file.relative_to(folder)): text_of(file) for file in files if file.exists()}


def leaks(texts):
    found = {place: [way for way, key in KEYS.items() if key in text] for place, text in texts.items()}
    return {place: ways for place, ways in found.items() if ways}


@pytest.mark.slow
def test_no_planted_key_is_in_anything_that_a_run_an_export_or_a_comparison_writes(root, model_folder):
    logs = {}

    def call(*arguments, status=0, program="verigrad", **variables):
        result = command(*arguments, cwd=root, program=program, env=os.environ | variables)
        assert result.returncode == status, result.stderr
        logs[f"the output of command {len(logs) + 1}, {arguments[0]}"] = result.stdout + result.stderr
        return result

    arms = {"plain": None, "faster": {"training": {"learning_rate": 0.02}}}
    content = {
        "experiment": "tiny",
        "pipelines": {"tiny": settings_with(model_folder, judged_with(KEYS["literal"]))},
        "comparisons": {"pair": {"extends": "tiny", "seeds": [0, 1], "samples": 16, "arms": arms}},
    }
    Path("pipelines.yaml").write_text(json.dumps(content))
    call("init")
    call("run", "tiny")
    override = f"reward.verifiers={json.dumps(judged_with(KEYS['override']))}"
    call("run", "pair/plain", "--set", override, "--out", "data/runs/down", status=1, JUDGE_IS_DOWN="1")
    call("repro", "--force", "--single-item", "plan", program="dvc")
    call("export", EXPERIMENT, "exported")
    # In this process, which saves importing torch for each.
    for run in Arms(Workspace(root), "pair").runs:
        verigrad.run(run.plan.name, run.overrides, out=run.folder.path, prefect=False)
    call("compare", "pair")

    texts = texts_in(root.parent) | logs
    assert leaks(texts) == {}
    # The search has looked where the keys would have been.
    for place in ("config.json", "adapter/lineage.json", "report.html", "rounds/verdicts/0000001.parquet"):
        assert "me:REDACTED@judge.invalid" in texts[f"workspace/{EXPERIMENT}/{place}"]
    for place in ("exported/adapter_lineage.json", "reports/pair/full_results.json", "data/runs/down/summary.json"):
        assert "me:REDACTED@judge.invalid" in texts[f"workspace/{place}"]
    assert all(
        words in texts["prefect/prefect.db"] for words in ("reward.verifiers=REDACTED", "was asked with REDACTED")
    )
    assert "pipelines.yaml" in texts["workspace/dvc.lock"]
    assert any("was asked with" in text for place, text in texts.items() if ".dvc/cache" in place)


def test_a_variable_that_is_not_set_is_refused_before_anything_is_written(root, model_folder, cli, monkeypatch):
    write_pipelines(root, tiny=settings_with(model_folder, judged_with(KEYS["literal"])))
    monkeypatch.delenv("JUDGE_KEY")
    assert_refused(cli("run", "tiny", "--no-prefect"), "pipelines.yaml:", "variable JUDGE_KEY, which is not set")
    assert [path.name for path in Path("data").iterdir()] == ["inputs"]


def test_a_refused_override_is_quoted_without_its_key(root, model_folder, cli):
    write_pipelines(root, tiny=tiny_settings(model_folder))
    for override in (
        f"sampler.vllm.urls=http://me:{KEYS['password']}@127.0.0.1:1",
        f"reward.verifiers={{name: misspelt, options: {{api_key: {KEYS['override']}}}}}",
    ):
        assert_refused(result := cli("run", "tiny", "--no-prefect", "--set", override), "REDACTED")
        assert "Planted" not in result.stderr


@pytest.mark.slow
def test_stored_settings_are_read_back_and_resumed_with_a_new_key(root, model_folder, cli, monkeypatch):
    write_pipelines(root, tiny=settings_with(model_folder, judged_with(KEYS["literal"])))
    for step in ("plan", "tasks", "train"):
        assert cli("step", step).returncode == 0
    assert "exactly what was stored" in cli("replay", EXPERIMENT, "--round", 1, "--stage", "verify").stdout

    monkeypatch.setenv("JUDGE_KEY", "Planted-rotated-8")
    write_pipelines(root, tiny=settings_with(model_folder, judged_with({"env": "JUDGE_KEY"})))
    assert cli("evaluate", EXPERIMENT).returncode == 0
    resumed = cli("run", "tiny", "--no-prefect", "--set", "rounds=2", "--out", shutil.copytree(EXPERIMENT, "copy"))
    assert (resumed.returncode, "Resuming after round 1" in resumed.stderr) == (0, True), resumed.stderr


@pytest.mark.slow
def test_a_run_that_stored_its_key_is_exported_without_it_and_resumes(root, model_folder, cli, monkeypatch):
    def write(api_key):
        verifier = {"name": "data/inputs/plain.py:judge", "options": {"api_key": api_key}}
        write_pipelines(root, tiny=settings_with(model_folder, [verifier]))

    Path("data/inputs/plain.py").write_text(
        "def judge(completion, answer, api_key):\n    return completion == answer\n"
    )
    write(KEYS["literal"])
    with monkeypatch.context() as as_in_the_first_release:
        as_in_the_first_release.setattr("verigrad.config.credentials.hide", lambda options, **_: options)
        assert cli("run", "tiny", "--no-prefect", "--out", "old").returncode == 0
    assert "adapter/lineage.json" in leaks(texts_in(Path("old")))

    assert cli("export", "old", "exported").returncode == 0
    assert leaks(texts_in(Path("exported"))) == {}
    for rounds, api_key in [(2, {"env": "JUDGE_KEY"}), (3, KEYS["override"])]:
        write(api_key)
        resumed = cli("run", "tiny", "--no-prefect", "--set", f"rounds={rounds}", "--out", "old")
        assert f"Resuming after round {rounds - 1}" in resumed.stderr
    assert leaks(texts_in(Path("old"))) == {}
    assert_refused(cli("run", "tiny", "--no-prefect", "--set", "seed=1", "--out", "old"), "seed was 0")


def test_an_older_dvc_yaml_is_not_left_to_copy_a_key(root, model_folder, cli):
    write_pipelines(root, tiny=settings_with(model_folder, judged_with(KEYS["literal"])))
    Path("dvc.yaml").write_text("stages: {plan: {cmd: verigrad step plan, params: [{pipelines.yaml: null}]}}")
    assert_refused(cli("step", "plan"), "would copy a key from pipelines.yaml into dvc.lock")
    shutil.copy(ROOT / "dvc.yaml", root)
    assert cli("step", "plan").returncode == 0


def test_an_environments_key_is_not_stored(root, cli):
    Path("own.py").write_text(
        "import gymnasium\n\ndef make(token, named):\n"
        "    assert token.startswith('Planted') and named.startswith('Planted')\n"
        "    return gymnasium.make('CartPole-v1')\n"
    )
    environment = {"name": "own.py:make", "options": {"token": KEYS["literal"], "named": {"env": "JUDGE_KEY"}}}
    write_pipelines(root, own=control_settings(rounds=1) | {"environment": environment})
    assert cli("run", "own", "--no-prefect", "--out", "run").returncode == 0
    assert leaks(texts_in(root)) == {}
    assert cli("evaluate", "run").returncode == 0


@pytest.mark.slow
def test_prefect_logs_the_exception_behind_a_failure_without_its_key(root):
    Path("own.py").write_text(
        "import os, gymnasium\n\n"
        "class Failing(gymnasium.Wrapper):\n"
        "    def step(self, action):\n"
        "        raise ValueError('it refused ' + os.environ['OWN_TOKEN'])\n\n"
        "def make():\n"
        "    return Failing(gymnasium.make('CartPole-v1'))\n"
    )
    write_pipelines(root, own=control_settings(rounds=1) | {"environment": {"name": "own.py:make"}})
    texts = {"its output": command("run", "own", cwd=root).stderr} | texts_in(root.parent)
    assert leaks(texts) == {}
    assert "\nValueError: it refused REDACTED" in texts["prefect/prefect.db"]
