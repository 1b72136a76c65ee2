"""Reward functions of the user's own and TRL's, their weights, and what happens when one fails."""

import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from judging import judging
from served import wait_for

from verigrad.envs.rewards.functions import RewardFunction, typed
from verigrad.envs.rewards.protocol import Calling
from verigrad.problems.verifiers.verdict import Answer
from verigrad.util.errors import InputError, RunError

FUNCTIONS = """
import os, subprocess, sys, time
from helper import HALF

def number(completion, answer):
    print("noise")
    return completion == answer

def with_feedback(task, completion, bonus=0):
    return HALF + bonus, f"Not {task['answer']}; hint: {task['my_hint']}"

async def whole(completion):
    return {"score": 5, "correct": False, "malformed": True, "feedback": "No."}

def moody(completion):
    if completion == "hang":
        child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
        with open("pids", "w") as file:
            file.write(f"{os.getpid()} {child.pid}")
        9 ** 9 ** 9 ** 9
    if completion == "slow":
        time.sleep(0.01)
    endings = {"raise": lambda: 1 / 0, "exit": sys.exit, "crash": lambda: os._exit(3), "ask": input}
    return endings.get(completion, lambda: {"nan": float("nan"), "none": None, "text": "1"}.get(completion, 1))()

def trl_text(prompts, completions, Gold, **kwargs):
    return [float(text == gold and prompt == "Six twice?") for prompt, text, gold in zip(prompts, completions, Gold)]

def trl_chat(completions, **kwargs):
    return [len(each[0]["content"]) for each in completions]

def trl_rank(completions, trainer_state, log_metric, **kwargs):
    log_metric("x", trainer_state.global_step)
    return [sorted(completions).index(text) for text in completions]

def trl_moody(completions, **kwargs):
    return [moody(text) for text in completions]

def trl_longest(completions, **kwargs):
    time.sleep(0.2 * len(completions) * ("bbbb" in completions))
    trl_moody(completions)
    return [float(len(text) == max(map(len, completions))) for text in completions]

def nameless(x):
    return 1
"""
TASK = {"question": "Six twice?", "answer": "12"}


@pytest.fixture(autouse=True)
def _with_functions(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(FUNCTIONS)
    Path("helper.py").write_text("HALF = 0.5")


def judge_of(*verifiers, **reward):
    rows = [{"question": "Six twice?", "Gold": "12", "My Hint": "even"}]
    return judging(rows, *verifiers, **reward)


def rewards(verdicts):
    return [verdict.reward for verdict in verdicts]


def test_a_function_may_return_a_number_a_pair_or_a_dictionary():
    assert [(each.reward, each.correct) for each in judge_of("mine.py:number")("12", "7")] == [(1, True), (0, False)]
    (pair,) = judge_of({"name": "mine.py:with_feedback", "pass_mark": 0.7, "options": {"bonus": 0.25}})("7")
    assert (pair.reward, pair.correct, pair.feedback) == (0.75, True, "Not 12; hint: even")
    (whole,) = judge_of("mine.py:whole")("7")
    assert (whole.reward, whole.correct, whole.status, whole.feedback) == (5, False, "malformed", "No.")
    assert not Path("__pycache__").exists()


def test_verifiers_combine_by_weight():
    verdicts = judge_of({"name": "auto", "weight": 2}, {"name": "format", "weight": 0.5})(
        "<think>a</think><answer>12</answer>", "<think>a</think><answer>7</answer>", "12"
    )
    assert [(each.reward, each.correct, each.status) for each in verdicts] == [
        (2.5, True, "ok"),
        (-1.5, False, "ok"),
        (1.5, True, "malformed"),
    ]


def test_functions_written_for_trl_work_unchanged():
    assert rewards(judge_of("mine.py:trl_text")("12", "7")) == [1, 0]
    assert rewards(judge_of({"name": "mine.py:trl_chat", "pass_mark": 3})("abc", "a")) == [3, 1]
    assert rewards(judge_of({"name": "mine.py:trl_rank", "pass_mark": 2})("c", "a", "b")) == [2, 0, 1]
    assert rewards(judge_of("exact", "mine.py:trl_moody")("none", "fine")) == [-1, 0]


def test_a_group_has_the_time_of_all_its_answers(caplog):
    assert rewards(judge_of("mine.py:trl_longest", timeout=0.5)("a", "bbbb", "cc", "d")) == [0, 1, 0, 0]
    assert not caplog.text
    assert rewards(judge_of("mine.py:trl_text", timeout=3600)(*["12"] * 4096)) == [1] * 4096


def test_the_rest_of_a_group_is_still_scored_together_when_one_answer_fails():
    assert rewards(judge_of("mine.py:trl_longest")("a", "raise", "bbb", "cc")) == [0, 0, 1, 0]


def test_trls_own_rewards_give_what_they_give_in_trl():
    from trl import rewards as trl

    texts = ["<think>\nHm.\n</think>\n\\boxed{12}", "\\boxed{7} 7 7 7 7 7 7 7 7 7 7 7 7 7 7"]
    answers = [Answer(text, list(text.encode())) for text in texts]
    given = {
        "completions": [[{"role": "assistant", "content": text}] for text in texts],
        "completion_ids": [answer.ids for answer in answers],
        "solution": ["12", "12"],
    }
    for name, options in {
        "accuracy_reward": None,
        "reasoning_accuracy_reward": None,
        "think_format_reward": None,
        "get_repetition_penalty_reward": {},
        "get_cosine_scaled_reward": {"max_len": 50},
        "get_soft_overlong_punishment": {"max_completion_len": 40, "soft_punish_cache": 10},
    }.items():
        expected = (getattr(trl, name) if options is None else getattr(trl, name)(**options))(**given)
        reply = RewardFunction(f"trl.rewards.{name}", options or {}, 0)(TASK, answers, Calling())
        assert [score.value for score in reply.scores] == expected
        assert expected[0] != expected[1]


@pytest.mark.parametrize("function", ["moody", "trl_moody"])
def test_a_failure_costs_only_its_own_answer(function):
    texts = ["raise", "fine", "hang", "12", "crash", "exit", "ask", "nan", "text", "none", "fine"]
    verdicts = judge_of("exact", f"mine.py:{function}", timeout=0.5)(*texts)
    unrated = "ok" if "trl" in function else "error"
    expected = {"fine": "ok", "12": "ok", "hang": "timeout", "none": unrated, "nan": unrated}
    assert [verdict.status for verdict in verdicts] == [expected.get(text, "error") for text in texts]
    assert rewards(verdicts) == [{"fine": 0, "12": 2}.get(text, -1) for text in texts]
    assert "mine.py:23: ZeroDivisionError" in verdicts[0].feedback
    wait_for(lambda: not any(map(is_alive, Path("pids").read_text().split())), 10)


def is_alive(pid):
    try:
        return psutil.Process(int(pid)).status() != "zombie"
    except psutil.NoSuchProcess:
        return False


def test_math_gives_the_same_score_in_any_thread_and_survives_a_tower():
    judge, texts = judge_of("math", timeout=3), ["\\boxed{\\sqrt{144}}", "\\boxed{7}"]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda text: judge(text)[0], texts * 4)) == judge(*texts) * 4
    tower, after = judge("\\boxed{9^{9^{9^{9^9}}}}", texts[0])
    assert (tower.status, tower.reward, after.correct) == ("timeout", -1, True)


def test_the_wait_in_a_queue_is_not_timed():
    judge = judge_of("mine.py:moody", timeout=1)
    with ThreadPoolExecutor(200) as pool:
        assert {verdicts[0].status for verdicts in pool.map(judge, ["slow"] * 200)} == {"ok"}


def test_a_hung_verifier_does_not_outlive_a_run_that_is_killed():
    Path("rows.jsonl").write_text('{"completion": "hang"}')
    arguments = ["-m", "verigrad", "score", "rows.jsonl", "--verifier", "mine.py:moody", "--timeout", "1"]
    with subprocess.Popen([sys.executable, *arguments]) as run:
        while not (Path("pids").exists() and Path("pids").read_text()):
            time.sleep(0.01)
        run.send_signal(signal.SIGKILL)
    worker, child = Path("pids").read_text().split()
    wait_for(lambda: not is_alive(worker) and not is_alive(child), 30)


def test_an_edit_during_a_run_is_not_picked_up_by_a_restart():
    judge = judge_of("mine.py:moody")
    Path("helper.py").write_text("HALF = 0.25")
    with pytest.raises(RunError, match="has changed during the run"):
        judge("crash", "fine")


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("mine.py:numbr", "mine.py: has no function 'numbr'. Did you mean 'number'"),
        ("mine.py:nameless", "has no parameter named 'completion'"),
        ("other.py:f", "other.py: cannot be read"),
        ("typo.py:f", "typo.py:2: is not valid Python"),
        ("imports.py:f", "imports.py:1: ModuleNotFoundError"),
    ],
)
def test_a_function_that_does_not_load_is_refused(name, words):
    Path("typo.py").write_text("\ndef f(:")
    Path("imports.py").write_text("import nothing_of_the_kind")
    with pytest.raises(InputError, match=words):
        judge_of(name)


def test_a_cell_that_spells_too_large_or_deep_a_literal_stays_text():
    assert [typed(cell) for cell in ("['a', 1.5]", '{"a": null}', "12", "007")] == [["a", 1.5], {"a": None}, 12, "007"]
    for cell in ("[" + "'a'," * 100_000 + "]", "[" * 50_000 + "]" * 50_000, "[" + "-" * 50_000 + "1]"):
        assert typed(cell) is cell
