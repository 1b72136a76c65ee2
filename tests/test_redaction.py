"""What counts as a secret in options and in text, and how options reach a function."""

import json
from pathlib import Path

import pytest
from judging import SUMS, judging, marks
from tiny import write_pipelines

from verigrad import redaction
from verigrad.config.control import Environment
from verigrad.config.reward import VerifierEntry
from verigrad.config.sampler import Vllm
from verigrad.credentials import options_of
from verigrad.errors import InputError, RewardDownError
from verigrad.redaction import redact

KEY = "planted-Key-42"


@pytest.fixture(autouse=True)
def _own_folder_and_secrets(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(redaction, "_known", set())


def stored(options, name="judge.py:judge"):
    return VerifierEntry(name=name, options=options).model_dump(mode="json")["options"]


@pytest.mark.parametrize(
    "options",
    [
        *({name: KEY} for name in ("api_key", "apiKey", "OPENAI_API_KEY", "token", "hf_token", "key", "judge_key")),
        *({name: KEY} for name in ("password", "db_pass", "client_secret", "aws_secret_access_key", "api_key2")),
        {"headers": {"Authorization": f"Token {KEY}", "X-Api-Key": KEY, "Cookie": f"id={KEY}"}},
        {"headers": [["Authorization", f"Bearer {KEY}"]]},
        {"headers": json.dumps({"x-api-key": KEY})},
        {"judges": [{"client": {"api_key": KEY}}]},
        {"auth": ["me", KEY], "api_keys": [KEY], "credentials": {"value": KEY}},
        {"url": f"https://me:{KEY}@judge.invalid/v1"},
        {"url": f"redis://:p@{KEY}@judge.invalid:6379"},
        {"url": f"https://judge.invalid/v1?model=small&key={KEY}"},
        {"database": f"host=judge.invalid password={KEY}"},
        {"command": ["judge", "--token", KEY]},
        {"anything": f"sk-proj-{KEY}"},
    ],
    ids=str,
)
def test_a_key_is_not_dumped_and_still_reaches_its_function(options):
    for entry in (VerifierEntry(name="judge.py:judge", options=options), Environment(name="Own-v0", options=options)):
        assert KEY not in entry.model_dump_json()
        assert options_of(entry) == options


def test_innocent_options_are_dumped_whole():
    options = {
        "max_tokens": 100000,
        "answer_key": "Answer2024",
        "key": "ground_truth",
        "sort_key": "Timestamp1",
        "token": "<think>",
        "eos_token": "end_of_text",
        "tokenizer": "org/some-model-7B",
        "secret_word": "giraffe",
        "auth": True,
        "pass_mark": 1000,
        "api_key": {"env": "JUDGE_KEY"},
        "url": "https://me@judge.invalid:8000/v1?model=small&max_tokens=10000",
        "rubric": "Basic arithmetic is enough. Key: clarity. Ask sk-learn-and-its-friends.",
    }
    assert stored(options) == options
    assert stored({"pattern": r"password=(\w+)", "key": KEY}, "regex") == {"pattern": r"password=(\w+)", "key": KEY}


def test_the_rest_of_a_url_is_kept():
    url = "https://me:{}@judge.invalid/v1?key={}&model=small"
    assert stored({"url": url.format(KEY, KEY)}) == {"url": url.format("REDACTED", "REDACTED")}


def test_vllms_arguments_are_dumped_without_keys():
    vllm = Vllm(arguments=["--hf-token", KEY, "--max-num-batched-tokens", 8192, f"--api-key={KEY}", "--enforce-eager"])
    assert vllm.model_dump(mode="json")["arguments"] == ["--max-num-batched-tokens", "8192", "--enforce-eager"]


def test_a_known_key_is_found_however_it_is_quoted():
    stored({"password": "a b/c\\é"})
    assert redact("a b/c\\é a%20b/c%5C%C3%A9 a+b%2Fc%5C%C3%A9 a b/c\\\\\\u00e9") == " ".join(["REDACTED"] * 4)


def test_keys_in_the_environment_are_found_and_its_other_values_are_not(monkeypatch):
    secrets = {"JUDGE_TOKEN": KEY, "JUDGE": "x7Kq29mZp41LbW83", "DATABASE": "postgres://me:opensesame@db.invalid"}
    others = {"JUDGE_MODEL": "org/some-model-7B", "TOKENIZERS_PARALLELISM": "false", "SSH_KEY": "/keys/of-mine"}
    for name, value in (secrets | others).items():
        monkeypatch.setenv(name, value)
    assert redact(f"{KEY} x7Kq29mZp41LbW83 opensesame") == "REDACTED REDACTED REDACTED"
    ordinary = f"{' '.join(others.values())} SyntaxError: Unexpected token: identifier. KeyError: 'answer'"
    assert redact(ordinary) == ordinary


def test_a_variable_is_read_at_any_depth_and_must_be_set(monkeypatch):
    entry = VerifierEntry(name="judge.py:judge", options={"judges": [{"api_key": {"env": "JUDGE_KEY"}}]})
    with pytest.raises(
        InputError, match="option api_key is read from the environment variable JUDGE_KEY, which is not"
    ):
        options_of(entry)
    monkeypatch.setenv("JUDGE_KEY", KEY)
    assert options_of(entry) == {"judges": [{"api_key": KEY}]}
    with pytest.raises(ValueError, match="env takes the name of an environment variable"):
        stored({"api_key": {"env": KEY}})


def test_a_stored_entry_gets_its_key_only_from_its_like_in_pipelines_yaml():
    def listing(*all_options):
        verifiers = [{"name": "judge.py:judge", "options": options} for options in all_options]
        write_pipelines(Path(), own={"model": {"name": "m"}, "reward": {"verifiers": verifiers}})

    options = {"api_key": KEY, "url": "https://judge.invalid"}
    entry = VerifierEntry(name="judge.py:judge", options=stored(options))
    listing(options, {"api_key": "another-Key-1", "url": "https://other.invalid"})
    assert options_of(entry) == options
    listing(options | {"url": "https://other.invalid"})
    with pytest.raises(InputError, match=r"option api_key held a key.*has no pipeline.*env: NAME"):
        options_of(entry)
    listing(options, options | {"api_key": "another-Key-1"})
    with pytest.raises(InputError, match="several different ones"):
        options_of(entry)


JUDGE = """
import os

def judge(completion, answer, api_key):
    os.environ["LOADED_TOKEN"] = "from-a-Dotenv-7"
    if completion == "raise":
        raise ValueError("x" * 1960 + api_key)
    if completion == "down":
        raise ConnectionRefusedError(f"no answer for {api_key}")
    print("calling with", api_key)
    is_right = completion == answer and api_key == "planted-Key-42"
    return {"score": is_right, "feedback": f"{api_key} {os.environ['LOADED_TOKEN']}", "extracted": api_key}
"""


def test_nothing_that_a_function_says_holds_a_key(capfd, caplog):
    Path("judge.py").write_text(JUDGE)
    verdicts = judging(SUMS, {"name": "judge.py:judge", "options": {"api_key": KEY}}, retry_seconds=0)
    right, raised = both = verdicts("17", "raise")
    assert marks(both) == [True, False]
    assert (right.feedback, right.extracted) == ("REDACTED REDACTED", "REDACTED")
    assert raised.feedback.endswith("xREDACTED")
    with pytest.raises(RewardDownError, match="no answer for REDACTED"):
        verdicts("down")
    assert "no answer for REDACTED" in caplog.text
    assert set(capfd.readouterr().err.splitlines()) == {"calling with REDACTED"}


def test_two_entries_that_differ_only_in_their_keys_each_get_their_own():
    Path("judge.py").write_text(JUDGE)
    entries = [{"name": "judge.py:judge", "options": {"api_key": key}} for key in ("another-Key-1", KEY)]
    assert judging(SUMS, *entries)("17")[0].reward == 1
