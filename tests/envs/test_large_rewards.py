"""A reward that would overflow a mean or a variance gives a message, and the largest that is allowed trains."""

import json
import math
from pathlib import Path

import pytest
from judging import SUMS, judging
from tiny import assert_refused, tiny_settings, write_pipelines

from verigrad.types import MAX_REWARD

FUNCTIONS = """
import zlib

def given(completion):
    return float(completion)

def given_for_trl(completions, **kwargs):
    return [int(completion) for completion in completions]

def signed(completion, size):
    return size if zlib.crc32(completion.encode()) % 2 else -size
"""


@pytest.fixture(autouse=True)
def _beside_the_functions(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("reward.py").write_text(FUNCTIONS)


def test_a_score_past_the_limit_is_a_failure_that_says_so():
    high, low, largest = judging(SUMS, {"name": "reward.py:given", "pass_mark": 1})("1e308", "-1e39", "1e12")
    assert (high.status, low.status, largest.status) == ("error", "error", "ok")
    assert "it returned 1e+308, and a reward may be at most 1e+12 from zero" in high.feedback
    assert largest.reward == MAX_REWARD


def test_an_integer_too_large_for_a_float_is_a_failure():
    assert judging(SUMS, "reward.py:given_for_trl")("9" * 400)[0].status == "error"


def test_a_weight_that_would_overflow_the_sum_is_refused(cli):
    Path("a.csv").write_text("question,answer,completion\nq,1,1\n")
    assert_refused(cli("score", "a.csv", "--verifier", "{name: exact, weight: 1e308}"), "or equal to 1000000")


def signed(size, **entry):
    return {"verifiers": [{"name": "reward.py:signed", "pass_mark": 1, "options": {"size": size}, **entry}]}


@pytest.mark.slow
def test_the_check_before_a_run_names_such_rewards(cli, model_folder):
    write_pipelines(Path(), p=tiny_settings(model_folder, reward=signed(1e308)))
    result = cli("check", "p")
    assert result.returncode
    assert "at most 1e+12 from zero" in " ".join((result.stdout + result.stderr).split())


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["grpo", "ppo", "sdpo", "dpo"])
def test_the_largest_rewards_train(run, algorithm):
    job = run(algorithm={"name": algorithm}, reward=signed(MAX_REWARD, weight=1e6), rounds=1)
    numbers = []
    json.loads(job.folder.summary.read_text(), parse_float=numbers.append, parse_constant=numbers.append)
    assert numbers
    assert all(math.isfinite(float(number)) for number in numbers)
