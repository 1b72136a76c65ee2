"""What counts as a secret in options and in text, and how options reach a function."""

import json
from pathlib import Path

import pytest
from judging import SUMS, judging, marks
from tiny import write_pipelines

from verigrad.config.credentials import options_of
from verigrad.config.text_settings import VerifierEntry, Vllm
from verigrad.control.settings import Environment
from verigrad.util import redaction
from verigrad.util.errors import InputError, RewardDownError
from verigrad.util.redaction import redact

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
        {"api_key_openai": KEY, "keys": [KEY], "tokens": {"openai": KEY}, "pwd": f"S3&{KEY}"},
        {"headers": [f"Authorization: Token {KEY}", "Accept: text/plain"]},
        {"headers": [["X-Api-Key", KEY]], "more": {"X-Token": f"Token {KEY}"}},
        {"url": f"postgresql://me:ab/{KEY}@db.invalid/x", "proxy": f"me:{KEY}@proxy.invalid:8080"},
        {"command": f"judge --api-key {KEY}", "other": f"curl -u me:{KEY}"},
        {"database": f"Uid=me;Pwd=a&{KEY};", "other": f"host=x password='my {KEY}'"},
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
        "token": "<extra_id_0>",
        "yes_token": "positive",
        "output_key": "Solution",
        "json_key": "finalAnswerExplanation",
        "signature": "two_sum_fast",
        "pass": "all_tests",
        "secret": "apple",
        "cookies": 1500,
        "api_key_env": "JUDGE_KEY",
        "schema": {"properties": {"password": {"type": "string"}}},
        "profile": "https://judge.invalid:8000/users/@me",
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


def test_a_weak_password_is_not_dumped():
    options = {"db_pass": "hunter2", "database": "Uid=me;Pwd=hunter2;", "judge_key": "abcdefghijklmnop"}
    assert stored(options) == {"db_pass": "REDACTED", "database": "Uid=me;Pwd=REDACTED;", "judge_key": "REDACTED"}


@pytest.mark.parametrize(
    "feedback",
    [
        "missing key: 'customerName'; cookies: 1500; Unexpected token: 'function'",
        "KeyError: key=UserName99. The secret: 4821 was expected, with signature: solve_it2",
        "tests pass: 10/12.00 for WHERE password='abc123'",
        "Basic JavaScript: write api_key=read_key() or use the --api-key flag. The answer is positive",
    ],
    # A test's name is put in the environment, whose keys are looked for.
    ids=range(4),
)
def test_innocent_feedback_is_kept_whole(feedback):
    stored({"api_key": "test", "yes_token": "positive"})
    assert redact(feedback) == feedback


def test_a_key_that_no_option_holds_is_found_by_its_look():
    text = "api_key='{0}', Authorization: Token {0}, https://judge.invalid/?key={0}&n=1, Bearer {0}"
    assert redact(text.format("Zx81QpLm04TyUv77Rr")) == text.format("REDACTED")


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


PRINTING = """
import os, subprocess

os.environ["LOADED_TOKEN"] = "from-a-Dotenv-7"

def judge(completion, answer, api_key):
    if completion == "print":
        subprocess.run(["echo", api_key, os.environ["LOADED_TOKEN"]])
        for letter in api_key + "\\n":
            os.write(2, letter.encode())
        os.write(1, b"more than a pipe holds\\n" * 5000)
        os.write(2, f"last {api_key}".encode())
        os._exit(1)
    return completion == answer
"""


def test_nothing_that_reaches_a_functions_descriptors_holds_a_key(capfd, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", KEY)
    Path("judge.py").write_text(PRINTING)
    verdicts = judging(SUMS, {"name": "judge.py:judge", "options": {"api_key": {"env": "JUDGE_KEY"}}})
    assert marks(verdicts("print")) == [False]
    expected = ["REDACTED REDACTED", "REDACTED", *["more than a pipe holds"] * 5000, "last REDACTED"]
    # An answer that ends the process is tried again.
    assert capfd.readouterr().err == "\n".join(expected) * 2


def test_a_function_that_prints_without_end_is_still_stopped():
    Path("judge.py").write_text(
        "def judge(completion, answer):\n    while completion == 'loop':\n        print()\n"
        "    return completion == answer\n"
    )
    verdicts = judging(SUMS, "judge.py:judge", timeout=0.5, retry_seconds=0)
    assert "was stopped after" in verdicts("17", "loop")[1].feedback


def test_two_entries_that_differ_only_in_their_keys_each_get_their_own():
    Path("judge.py").write_text(JUDGE)
    entries = [{"name": "judge.py:judge", "options": {"api_key": key}} for key in ("another-Key-1", KEY)]
    assert judging(SUMS, *entries)("17")[0].reward == 1
