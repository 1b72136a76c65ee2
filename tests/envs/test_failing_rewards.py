"""A reward that fails never improves a score, and one that is down or blind stops the run."""

import json
import logging
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from judging import SUMS, judging, pipeline_of, write_rows
from reporting import summary_card
from tiny import assert_refused, tiny_settings, write_pipelines

import verigrad
from verigrad.envs.rewards.judge import Judge
from verigrad.store.run_folder import RunFolder
from verigrad.text.checks.everything import check_before_training
from verigrad.util.errors import InputError, RunError

FUNCTIONS = r"""
import functools, os, re, time, zlib
import httpx

def returns_false(completion, answer):
    return answer in completion

def raises(completion, answer):
    assert answer in completion
    return True

def trl_returns_zero(completions, answer, **kwargs):
    return [2.0 * (own in completion) for completion, own in zip(completions, answer)]

def trl_raises(completions, answer, **kwargs):
    return [2.0 * (completion.index(own) >= 0) for completion, own in zip(completions, answer)]

def tag_bonus(completion):
    return 0.5 * (" " in completion)

def signed(completion, answer):
    while completion == "loop":
        pass
    return 1 if int(completion) == int(answer) else -3

CLIENT = httpx.AsyncClient(trust_env=False)

async def judged(completion, answer):
    reply = await CLIENT.post(open("url").read(), json=[completion, answer])
    return reply.raise_for_status().json()

SYNC = httpx.Client(trust_env=False)

def ask(completion, answer):
    return SYNC.post(open("url").read(), json=[completion, answer]).raise_for_status().json()

def hiding(instead):
    def reward(completions, answer, **kwargs):
        try:
            return list(map(ask, completions, answer))
        except Exception:
            return [instead] * len(completions)
    return reward

def gated(completion):
    return completion.startswith("ask me ") and ask(completion, "me")

cached = functools.lru_cache(ask)

def none_when_down(completions, answer, **kwargs):
    return [None if os.path.exists("down") else float(c == a) for c, a in zip(completions, answer)]

def runs_tests(completion, tests):
    exec(f"{completion}\n{tests}", {})
    return True

STOCK = {"apples": 17}

def uses_stock(completion, answer):
    if completion == "clear":
        STOCK.clear()
    return STOCK["apples"] and completion == answer

def countdown(completion, answer):
    first, second = re.search("<answer>(.*)</answer>", completion)[1].split("+")
    assert int(first) + int(second) == int(answer)
    return True

def thought_size(completion):
    return len(completion.split("<think>")[1]) / 1000

def unused_answer(completions, **kwargs):
    return [float(bool(kwargs["answer"]))] * len(completions)

def coin(completion, answer):
    return zlib.crc32(f"{completion}{answer}".encode()) % 2

def opaque(completion, answer):
    if os.path.exists("down"):
        raise RuntimeError("no verdict")
    while os.path.exists("hung"):
        time.sleep(0.01)
    return completion == answer

def broken(completion, answer):
    return completion == answer.nothing

def blind(completions, answer, **kwargs):
    return [float(bool(completion)) for completion, own in zip(completions, answer)]

def blind_out_of_ten(completion, task):
    return 10 * bool(task["answer"])

def no_reference(completion):
    return "e" in completion
"""
LETTERS = [{"question": f"Name letter {n}.", "answer": "eaot"[n % 4]} for n in range(120)]


@pytest.fixture(autouse=True)
def _with_functions(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("r.py").write_text(FUNCTIONS)


@pytest.fixture
def declare(model_folder, tmp_path):
    def declare(*verifiers, **changes):
        sources = {"sources": write_rows(LETTERS), "levels": [1]}
        reward = {"verifiers": list(verifiers), "retry_seconds": 0.2}
        sampler = {"max_new_tokens": 4, "stop": []}
        write_pipelines(
            tmp_path, tiny=tiny_settings(model_folder, tasks=sources, reward=reward, sampler=sampler, **changes)
        )

    return declare


def train(out="out"):
    return verigrad.run("tiny", out=out, prefect=False)


@pytest.mark.parametrize(
    ("names", "others", "algorithm"),
    [
        (("returns_false", "raises"), [], {"name": "grpo"}),
        (("trl_returns_zero", "trl_raises"), ["r.py:tag_bonus"], {"name": "dapo", "divide_by_std": False}),
    ],
)
def test_raising_on_a_wrong_answer_gives_what_returning_false_does(declare, names, others, algorithm):
    runs = []
    for name in names:
        declare(*others, f"r.py:{name}", algorithm=algorithm, evaluation={"size": 15, "k": 4})
        runs.append(train(name))
    plain, raising = runs
    assert raising.summary["final"]["verifier_errors"] > plain.summary["final"]["verifier_errors"] == 0
    for policy in ("baseline", "final", "best"):
        assert raising.summary[policy] | {"verifier_errors": 0} == plain.summary[policy]
    assert 0 < plain.summary["final"]["avg_at_k"] < 1
    assert raising.summary["gain"] == plain.summary["gain"]
    for table, columns in {"batch": ["advantage", "in_loss"], "metrics": ["accuracy", "mean_reward"]}.items():
        assert raising.table(table).select(columns) == plain.table(table).select(columns)
    assert any(plain.table("batch")["advantage"].to_pylist())
    kinds = [[each["kind"] for each in run.summary["diagnosis"] if each["kind"] != "verifier_errors"] for run in runs]
    assert kinds[0] == kinds[1]


def test_an_answer_that_breaks_or_stalls_the_reward_is_the_worst_of_its_group():
    verdicts = judging(SUMS, "r.py:signed", timeout=0.5)("17", "5", "five", "loop")
    assert [(each.reward, each.correct, each.status) for each in verdicts] == [
        (1, True, "ok"),
        (-3, False, "ok"),
        (-3, False, "error"),
        (-3, False, "timeout"),
    ]


def test_good_form_does_not_lift_a_failure_above_a_wrong_answer():
    verdicts = judging(SUMS, "r.py:tag_bonus", "r.py:signed")("5", "five or so")
    assert [each.reward for each in verdicts] == [-3, -3]


class ServerForManyCalls(ThreadingHTTPServer):
    # The default is 5, and a connection beyond that is tried again only after a second.
    request_queue_size = 128


class JudgeServer:
    """Passes a completion that holds the answer. It fails with a 500 on "poison"."""

    def __init__(self):
        self.port, self.status, self._server = 0, 200, None

    def start(self):
        own = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                completion, answer = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                self.send_response(500 if completion == "poison" else own.status)
                self.end_headers()
                self.wfile.write(json.dumps(answer in completion).encode())

            def log_message(self, *_):
                pass

        self._server = ServerForManyCalls(("127.0.0.1", self.port), Handler)
        self.port = self._server.server_port
        Path("url").write_text(f"http://127.0.0.1:{self.port}")
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self._server.shutdown()
        self._server.server_close()


@pytest.fixture
def server():
    server = JudgeServer()
    server.start()
    yield server
    server.stop()


def test_a_judge_that_goes_down_for_good_stops_the_run_which_resumes_when_it_is_back(declare, server, cli):
    declare("r.py:judged")
    unbroken = train("unbroken")

    class StopAfterRoundOne(logging.Handler):
        def emit(self, record):
            if RunFolder(Path("out")).finished_rounds() == 1:
                server.stop()

    logging.getLogger("verigrad").addHandler(handler := StopAfterRoundOne())
    result = cli("run", "tiny", "--out", "out", "--no-prefect")
    logging.getLogger("verigrad").removeHandler(handler)
    assert result.returncode == 1
    assert "r.py:judged is down" in result.stderr
    stopped = verigrad.Run("out").summary
    assert [stopped[key] for key in ("status", "rounds", "final", "diagnosis")] == ["failed", 1, None, None]
    assert cli("run", "tiny", "--out", "out", "--no-prefect").returncode == 1

    server.start()
    assert cli("run", "tiny", "--out", "out", "--no-prefect", "--set", "reward.retry_seconds=5").returncode == 0
    assert verigrad.Run("out").summary == unbroken.summary
    weights = [Path(name, "adapter", "adapter_model.safetensors").read_bytes() for name in ("out", "unbroken")]
    assert weights[0] == weights[1]


def test_a_short_outage_is_waited_out(server, caplog):
    judge = judging(SUMS, "r.py:judged")
    server.stop()
    threading.Timer(0.3, server.start).start()
    assert [(each.correct, each.status) for each in judge("17", "5")] == [(True, "ok"), (False, "ok")]
    assert "is down" in caplog.text


def test_a_servers_error_is_the_answers_fault_only_if_it_still_judges_others(server):
    judge = judging(SUMS, "r.py:judged", retry_seconds=0)
    assert [each.status for each in judge("poison", "17")] == ["error", "ok"]
    for server.status in (500, 429, 401):
        with pytest.raises(RunError, match=f"(?s)is down.*{server.status}"):
            judge("17")


@pytest.mark.parametrize("instead", [None, 0.0, 0.5])
def test_an_outage_that_the_function_hides_stops_it_all_the_same(server, instead):
    judge = judging(SUMS, {"name": "r.py:hiding", "options": {"instead": instead}}, retry_seconds=0)
    assert [each.reward for each in judge("poison")] == [instead]
    server.status = 500
    with pytest.raises(RunError, match="is down"):
        judge("17")
    server.stop()
    with pytest.raises(RunError, match="is down"):
        judge("17")


def test_a_cache_does_not_hide_that_its_server_is_failing(server):
    judge = judging(SUMS, "r.py:cached", retry_seconds=0)
    server.status = 500
    with pytest.raises(RunError, match="is down"):
        judge("so 17")


def test_a_server_that_fails_on_the_first_answer_to_reach_it_is_down(server):
    judge = judging(SUMS, "r.py:gated", retry_seconds=0)
    server.status = 500
    with pytest.raises(RunError, match="is down"):
        judge("ask me now")


def test_none_for_an_answer_that_was_scored_before_is_an_outage():
    judge = judging(SUMS, "format", "r.py:none_when_down", retry_seconds=0)
    Path("down").touch()
    with pytest.raises(RunError, match="It gave None"):
        judge("17")
    with pytest.raises(InputError, match="gives None for every answer"):
        judging(SUMS, "format", "r.py:none_when_down")


def test_what_an_answers_own_code_does_is_never_an_outage():
    rows = [{"question": f"Set x to {n}.", "tests": f"assert x == {n}"} for n in range(9)]
    judge = judging(rows, "r.py:runs_tests", timeout=0.3, retry_seconds=0)
    verdicts = judge("while 1: pass", "open('absent')", "raise ConnectionError", "x = 0")
    assert [each.status for each in verdicts] == ["timeout", "error", "error", "ok"]


def test_a_function_whose_state_an_answer_has_ruined_is_started_again():
    verdicts = judging(SUMS, "r.py:uses_stock", retry_seconds=0)("clear", "17")
    assert [(each.status, each.correct) for each in verdicts] == [("error", False), ("ok", True)]


@pytest.mark.parametrize("verifiers", [["r.py:countdown"], ["r.py:returns_false", "r.py:thought_size"]])
def test_a_reward_that_raises_on_what_it_cannot_read_is_not_stopped(verifiers):
    config = pipeline_of(SUMS, *verifiers)
    assert check_before_training(config, Judge.of(config))
    (verdict,) = judging(SUMS, *verifiers)("<think>17</think><answer>11+6</answer>")
    assert verdict.correct


@pytest.mark.parametrize("name", ["unused_answer", "coin"])
def test_a_reward_that_ignores_the_answer_that_it_takes_is_stopped(name):
    config = pipeline_of(SUMS, f"r.py:{name}")
    with pytest.raises(InputError, match="as readily"):
        check_before_training(config, Judge.of(config))


def test_a_run_is_scored_again_without_its_task_file(declare, cli):
    declare("r.py:returns_false", rounds=1)
    run = train()
    Path("rows.jsonl").unlink()
    assert json.loads(cli("evaluate", "out").stdout)["accuracy"] == run.summary["final"]["accuracy"]
    assert cli("replay", "out", "--round", 1, "--stage", "verify").returncode == 0


@pytest.mark.parametrize("fault", ["down", "hung"])
def test_a_reward_that_now_fails_on_references_too_is_down(fault):
    judge = judging(SUMS, "r.py:opaque", retry_seconds=0, timeout=0.3)
    Path(fault).touch()
    with pytest.raises(RunError, match="fails on an answer that it scored before"):
        judge("17")


def test_a_reward_that_never_works_on_a_reference_is_refused():
    with pytest.raises(InputError, match=r"(?s)fails on the tasks' own answers.*r.py:\d+: AttributeError"):
        judging(SUMS, "r.py:broken")


@pytest.mark.parametrize("verifiers", [["r.py:blind"], ["r.py:tag_bonus", "r.py:blind"], ["r.py:blind_out_of_ten"]])
def test_a_reward_that_passes_any_answer_stops_the_run_before_it_trains(declare, cli, verifiers):
    declare(*verifiers)
    result = cli("run", "tiny", "--out", "out", "--no-prefect")
    assert_refused(result, "passes wrong answers as readily", "16 with another")
    assert "Loading" not in result.stderr


@pytest.mark.parametrize("verifiers", [["json"], ["exact", "r.py:broken"]])
def test_a_verifier_that_fails_on_every_answer_stops_the_run_before_it_trains(declare, cli, verifiers):
    declare(*verifiers)
    assert_refused(cli("run", "tiny", "--out", "out", "--no-prefect"), "fails on every answer, references included")


def test_a_reward_that_needs_no_reference_trains_and_the_checks_head_its_report(declare):
    declare("r.py:no_reference", rounds=1)
    run = train()
    findings = {finding["kind"]: finding for finding in run.summary["checks"]}
    assert findings["references"]["alarm"]
    assert findings["holdout"]["alarm"]
    folder = RunFolder(run.folder)
    for report in (run.report.read_text(), summary_card(folder)):
        assert report.index("reference answers fail") < report.index("All 1 rounds ran")
