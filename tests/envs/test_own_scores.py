"""Each reward's own score, and what a function written for TRL logs, as the judge gives them."""

from pathlib import Path

import pytest
from judging import SUMS, judging, write_rows

from verigrad.envs.rewards.judge import Judge
from verigrad.envs.rewards.reward_log import RewardLog
from verigrad.text.settings import TextPipeline

REWARDS = """
def brevity(completion, limit):
    return float(len(completion) <= limit)

def only_digits(completions, **kwargs):
    return [0.5 if text.isdigit() else None for text in completions]

def logs(completions, log_metric, log_extra, **kwargs):
    log_metric("answers", len(completions))
    for text in completions:
        log_metric("letters", len(text))
    log_extra("shouted", [text.upper() for text in completions])
    log_extra("token", ["sk-Abc123def456ghi789jkl"] * len(completions))
    return [1 / len(text) for text in completions]

def only_logs(completions, log_metric, **kwargs):
    log_metric("answers", -1)
    return [None] * len(completions)
"""


@pytest.fixture(autouse=True)
def _with_rewards(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("r.py").write_text(REWARDS)


def bonus(function, weight=1, **options):
    return {"name": f"r.py:{function}", "decides": False, "weight": weight, "options": options}


def test_each_reward_keeps_its_score_before_its_weight_and_a_namesake_is_numbered():
    verifiers = "exact", bonus("brevity", 0.1, limit=2), bonus("brevity", 0.2, limit=5), bonus("only_digits")
    right, wrong = judging(SUMS, *verifiers)("17", "none")
    assert right.scores == {"exact": 1, "brevity": 1, "brevity-2": 1, "only_digits": 0.5}
    assert wrong.scores == {"exact": -1, "brevity": 0, "brevity-2": 1, "only_digits": None}
    assert (right.reward, wrong.reward) == pytest.approx((1.8, -0.8))


def test_a_reward_has_one_name_in_every_source_and_auto_keeps_its_own():
    sources = [
        "syllogism",
        {"name": write_rows(SUMS), "verifiers": ["exact", bonus("brevity", limit=2)]},
        {"name": "movement", "verifiers": ["auto", bonus("brevity", limit=9), bonus("brevity", 3, limit=2)]},
    ]
    judge = Judge.of(TextPipeline.model_validate({"model": {"name": "m"}, "tasks": {"sources": sources}}))
    assert judge.reward_names == ["auto", "exact", "brevity", "brevity-2"]
    assert judge.rubrics["movement"].names == ["auto", "brevity-2", "brevity"]


def test_every_logged_value_is_kept_once_also_from_a_function_that_gives_no_score():
    verdicts = judging(SUMS, "exact", bonus("logs"), bonus("only_logs"))("17", "abc")
    assert [verdict.logged_metrics for verdict in verdicts] == [{"answers": [2, -1], "letters": [2, 3]}, {}]
    assert [verdict.logged_extra["shouted"] for verdict in verdicts] == ["17", "ABC"]
    assert verdicts[0].logged_extra["token"] == "REDACTED"


def test_a_reward_that_fails_has_no_score_and_only_the_call_that_counted_is_logged():
    # It divides by the empty answer's length. The others are then tried alone, and together again.
    empty, right, wrong = judging(SUMS, "exact", bonus("logs"))("", "17", "abcd")
    assert (empty.status, empty.scores) == ("error", {"exact": -1, "logs": None})
    assert (empty.logged_metrics, empty.logged_extra) == ({}, {})
    assert (right.logged_metrics, wrong.logged_metrics) == ({"answers": [2], "letters": [2, 4]}, {})
    assert (wrong.scores["logs"], wrong.logged_extra["shouted"]) == (0.25, "ABCD")


def test_what_cannot_be_stored_is_dropped_without_an_error():
    log = RewardLog()
    for value in (float("nan"), float("inf"), 1e300, "many", None, [1, 2], True):
        log.log_metric("x", value)
    log.log_extra("too few", [1])
    log.log_extra("no list", 3)
    log.log_extra("odd", [float("nan"), {1}])
    assert log.by_answer(2, str) == [({"x": [1.0]}, {"odd": "nan"}), ({}, {"odd": "{1}"})]
