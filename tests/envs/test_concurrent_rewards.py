"""Calls of a reward that waits overlap, and give what they would one after another."""

import json
import logging
import threading
from pathlib import Path

import pytest
from judging import SUMS, judge_and_tasks, marks, pipeline_of, write_rows

from verigrad.config.text_settings import VerifierEntry
from verigrad.envs.rewards import process_pool
from verigrad.envs.rewards.protocol import Calling, Request
from verigrad.envs.rewards.retrying import RetryingVerifier
from verigrad.envs.rewards.verifier_process import VerifierProcess
from verigrad.problems.verifiers.verdict import Answer

FUNCTIONS = r"""
import asyncio, functools, itertools, os, re, signal, subprocess, tempfile, threading, time
from time import sleep

print("loaded", file=open("loads.log", "a"))
FOUR, ASYNC_FOUR = threading.Barrier(4, timeout=8), asyncio.Barrier(4)
TURNS = [threading.Event() for _ in range(4)]
TWO_SEATS = threading.Semaphore(2)
PAIR = threading.Barrier(2, timeout=8)

def number(text):
    return float(re.sub(r"\D", "", text) or 0)

def meets(completion, answer):
    sleep(0.001)
    if completion.startswith("meet"):
        FOUR.wait()
    return completion.endswith(answer)

async def meets_async(completion, answer):
    await asyncio.sleep(0.001)
    if completion.startswith("meet"):
        await ASYNC_FOUR.wait()
    return completion.endswith(answer)

def ranks(completions, **kwargs):
    sleep(0.001)
    if completions[0].startswith("meet"):
        FOUR.wait()
    return [sorted(completions).index(each) for each in completions]

def backwards(completion):
    sleep(0.001)
    if completion != "first":
        own = int(completion)
        assert own == 3 or TURNS[own + 1].wait(8)
        TURNS[own].set()
    return number(completion)

def two_seats(completion):
    sleep(0.001)
    if completion != "first":
        has_seat = TWO_SEATS.acquire(blocking=False)
        PAIR.wait()
        TWO_SEATS.release()
        return has_seat
    return 1

def in_main_thread():
    return float(threading.current_thread() is threading.main_thread())

def computes(completion):
    return in_main_thread()

def sleeps_and_computes(completion):
    sleep(0.001)
    until = time.process_time() + 0.12
    while time.process_time() < until:
        pass
    return in_main_thread()

def blocks(completion):
    return threading.Event().wait(0.3) if completion == "first" else FOUR.wait() < 4

SEEN, AT_WORK, TICKETS, MODEL = [], [], itertools.count(), None

def counts(completion):
    sleep(0.001)
    SEEN.append(completion)
    return len(SEEN)

def counts_late(completion):
    sleep(0.02 if completion == "2" else 0.001)
    if completion != "first":
        SEEN.append(completion)
    return len(SEEN)

class Counter:
    def __init__(self):
        self.calls = 0

    async def __call__(self, completion):
        await asyncio.sleep(0.001)
        self.calls += 1
        return self.calls

def takes_tickets(completion):
    sleep(0.001)
    return next(TICKETS)

def borrows(completion):
    AT_WORK.append(completion)
    sleep(0.005)
    return number(AT_WORK.pop(0)) + len(AT_WORK)

def alarms_late(completion):
    sleep(0.001)
    try:
        if completion != "first":
            signal.signal(signal.SIGALRM, signal.SIG_IGN)
            signal.alarm(0)
        return number(completion)
    except Exception:
        return -5

def shares_a_file_late(completion):
    sleep(0.001)
    if completion == "first":
        return 0
    with open("answer.txt", "w") as file:
        file.write(completion)
    sleep(0.005)
    return number(open("answer.txt").read())

def runs_a_program(completion):
    sleep(0.001)
    subprocess.run(["true"])
    return in_main_thread()

def loads_late(completion):
    global MODEL
    sleep(0.001)
    if completion != "first" and MODEL is None:
        print("model", file=open("loads.log", "a"))
        sleep(0.02)
        MODEL = bytearray(1)
    return 1

def declines(completion):
    sleep(0.001)
    return in_main_thread()

declines.concurrent = False

def insists(completion):
    SEEN.append(completion)
    return completion == "first" or FOUR.wait() < 4

insists.concurrent = True

@functools.cache
def pattern():
    return re.compile("first")

def tidy(completion):
    with tempfile.NamedTemporaryFile("w") as file:
        print(completion, file=file)
    print(completion, file=open("calls.log", "a"))
    asyncio.run(asyncio.sleep(0))
    sleep(0.001)
    return bool(pattern().match(completion)) or FOUR.wait() < 4

def fails(completion):
    sleep(0.001)
    if completion == "hang":
        sleep(60)
    if completion == "stuck":
        re.match("(a+)+b", "a" * 60)
    if completion == "crash":
        os._exit(3)
    return 1 if completion == "first" else int(completion)

def late_in_company(completion):
    sleep(0.001 if in_main_thread() else 60)
    return number(completion)
"""
TASK = {"question": "?"}
DIGITS = ["0", "1", "2", "3"]


@pytest.fixture(autouse=True)
def _with_functions(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("r.py").write_text(FUNCTIONS)


def scores(name, texts, concurrency=16, timeout=10, first_calls=1):
    """After a first call, which shows what the function is like."""
    process = VerifierProcess(VerifierEntry(name=f"r.py:{name}"), timeout, 1)
    verifier = RetryingVerifier(process, 0, concurrency)
    for _ in range(first_calls):
        verifier(TASK, [Answer("first")], Calling())
    return verifier(TASK, [Answer(text) for text in texts], Calling()).scores


def values(name, texts, **settings):
    return [score.value for score in scores(name, texts, **settings)]


@pytest.mark.parametrize("name", ["meets", "meets_async"])
def test_answers_overlap_within_a_group_and_across_groups_in_one_process(name):
    judge, tasks = judge_and_tasks(pipeline_of(SUMS, f"r.py:{name}"))
    assert marks(judge(tasks[0], [Answer(f"meet {n}") for n in range(16, 20)])) == [False, True, False, False]
    verdicts = judge.many([(task, [Answer("meet 19")]) for task in tasks[:4]])
    assert [(each.status, each.correct) for (each,) in verdicts] == [("ok", n == 2) for n in range(4)]
    assert Path("loads.log").read_text() == "loaded\n"


def test_groups_overlap_but_stay_whole_for_a_function_written_for_trl():
    judge, tasks = judge_and_tasks(pipeline_of(SUMS, "exact", {"name": "r.py:ranks", "decides": False}))
    verdicts = judge.many([(task, [Answer(f"meet {letter}") for letter in "cab"]) for task in tasks[:4]])
    assert [[each.reward for each in group] for group in verdicts] == [[1, -1, 0]] * 4


@pytest.mark.slow
def test_score_overlaps_its_rows(cli):
    write_rows([row | {"completion": "meet 18"} for row in SUMS[:4]], "answers.jsonl")
    printed = cli("score", "answers.jsonl", "--verifier", "r.py:meets").stdout.splitlines()
    assert [json.loads(line)["reward"] for line in printed] == [0, 1, 0, 0]


def test_scores_keep_their_order_when_calls_end_in_the_opposite_one():
    assert values("backwards", DIGITS) == [0, 1, 2, 3]


def test_no_more_calls_run_at_once_than_the_setting_allows():
    assert values("two_seats", DIGITS * 2, concurrency=2) == [1] * 8


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tidy", "insists"])
def test_harmless_habits_or_the_users_word_leave_calls_to_overlap(name):
    assert values(name, DIGITS) == [1] * 4


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        pytest.param("computes", [1, 1, 1, 1], marks=pytest.mark.slow),
        ("counts", [2, 3, 4, 5]),
        ("counts_late", [1, 2, 3, 4]),
        ("alarms_late", [0, 1, 2, 3]),
        ("shares_a_file_late", [0, 1, 2, 3]),
        pytest.param("Counter", [2, 3, 4, 5], marks=pytest.mark.slow),
        pytest.param("takes_tickets", [1, 2, 3, 4], marks=pytest.mark.slow),
        pytest.param("borrows", [0, 1, 2, 3], marks=pytest.mark.slow),
        pytest.param("runs_a_program", [1, 1, 1, 1], marks=pytest.mark.slow),
        pytest.param("declines", [1, 1, 1, 1], marks=pytest.mark.slow),
    ],
)
def test_calls_that_could_affect_one_another_or_do_not_wait_go_one_at_a_time(name, expected):
    assert values(name, DIGITS) == expected


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sleeps_and_computes", "blocks"])
def test_a_second_call_shows_whether_a_function_computes_or_blocks(name):
    assert values(name, DIGITS, first_calls=2) == [1] * 4


def test_the_user_is_told_once_why_calls_do_not_overlap(caplog):
    caplog.set_level(logging.INFO, "verigrad")
    values("counts", DIGITS)
    assert caplog.text.count("one at a time, since it keeps state between calls") == 1


@pytest.mark.slow
def test_a_model_that_is_loaded_on_first_need_is_loaded_once():
    assert values("loads_late", DIGITS) == [1] * 4
    assert Path("loads.log").read_text() == "loaded\nmodel\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "status"), [("x", "error"), ("crash", "error"), ("hang", "timeout"), ("stuck", "timeout")]
)
def test_a_failure_among_overlapping_calls_costs_only_its_own_answer(text, status):
    found = scores("fails", ["1", text, "2"], timeout=1)
    assert [(each.value, each.status) for each in found] == [(1, "ok"), (None, status), (2, "ok")]


@pytest.mark.slow
def test_a_call_that_is_late_only_in_company_is_not_a_timeout():
    assert values("late_in_company", DIGITS, timeout=1) == [0, 1, 2, 3]


@pytest.mark.slow
@pytest.mark.parametrize("verifier", ["code", "auto"])
def test_code_is_judged_on_every_core_across_groups_and_by_its_own_clock(verifier, monkeypatch):
    rows = [{"question": f"Write f(x), which adds {n}.", "test_list": [f"assert f(1) == {n + 1}"]} for n in range(20)]
    rows = [row | {"answer": f"def f(x): return x + {n}"} for n, row in enumerate(rows)]
    monkeypatch.setattr(process_pool, "usable_cores", lambda: 2)
    judge, tasks = judge_and_tasks(pipeline_of(rows, verifier, timeout=0.001))
    both, call, used = threading.Barrier(2, timeout=20), VerifierProcess.__call__, set()

    def meeting(process, *given, **named):
        used.add(process)
        both.wait()
        return call(process, *given, **named)

    monkeypatch.setattr(VerifierProcess, "__call__", meeting)
    verdicts = judge.many([(task, [Answer("def f(x):\n    return x + 2")]) for task in tasks[:4]])
    assert [(each.status, each.correct) for (each,) in verdicts] == [("ok", n == 2) for n in range(4)]
    assert len(used) == 2


def test_equal_answers_are_put_to_a_built_in_verifier_once():
    asked = []

    class Noting(VerifierProcess):
        def __call__(self, task, answers, calling, *, watch=False):
            asked.append(Request(task, answers, calling))
            return super().__call__(task, answers, calling)

    verifier = RetryingVerifier(Noting(VerifierEntry(name="regex", options={"pattern": "a+"}), 10, 1), 0, 16)
    found = verifier(TASK, [Answer(text, [n]) for n, text in enumerate(["a", "b", "a", "b", "aa"])], Calling()).scores
    assert [each.correct for each in found] == [True, False, True, False, True]
    assert [each.answers[0].text for each in asked] == ["a", "b", "aa"]
