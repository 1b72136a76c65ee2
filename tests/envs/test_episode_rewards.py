"""The verifier `environment`, and what reward functions are given of an episode."""

import json
from pathlib import Path

import pytest
from judging import SUMS, judge_and_tasks, marks, write_rows
from pydantic import ValidationError
from tiny import assert_refused

from verigrad.config.text_settings import VerifierEntry
from verigrad.envs.rewards.judge import Rubric
from verigrad.envs.rewards.listing import verifiers_of
from verigrad.envs.rewards.scorers import EnvironmentScorer
from verigrad.problems.verifiers.verdict import Answer
from verigrad.text.checks.reward_quality import check_verifiers
from verigrad.text.settings import TextPipeline
from verigrad.types import Outcome
from verigrad.util.errors import InputError

CODE = '''
import json

def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: One.
        b: The other.
    """
    return a + b

class Game:
    def reset(self, seed=None, options=None):
        return f"Game {seed}", {}

    def step(self, text):
        return "", 1.0, True, False, {}

class Board:
    def reset(self, **row):
        self.reward = 0.0

    def move(self) -> str:
        """Make a move."""
        return "Done."

class Paying(Board):
    def get_reward(self):
        return self.reward

def of_environments(environments, **kwargs):
    return [env.reward for env in environments]

def from_keywords(completions, **kwargs):
    return [env.reward for env in kwargs["environments"]]

def shows(completions, completion_ids, **kwargs):
    return [(0, json.dumps(each)) for each in zip(completions, completion_ids)]

def correctness(completions, answer, **kwargs):
    return [float(each[1]["content"] == own == each[-1]["content"]) for each, own in zip(completions, answer)]

def with_a_tool(completion, answer, transcript):
    return completion == answer and any(message["role"] == "tool" for message in transcript)

def turns(transcript):
    return len(transcript) / 10

def as_text(completions, answer, **kwargs):
    return [2.0 * (each.strip() == own) for each, own in zip(completions, answer)]
'''
CALL = {"function": {"name": "add", "arguments": {"a": 11, "b": 6}}}
TOOLS = {"tools": ["w.py:add"]}


@pytest.fixture(autouse=True)
def _with_code(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("w.py").write_text(CODE)


def pipeline(*verifiers, rows=SUMS, source=None, **episodes):
    settings = {"model": {"name": "m"}, "tasks": {"sources": source or write_rows(rows)}, "episodes": episodes}
    reward = {"verifiers": list(verifiers or ["auto"])}
    return TextPipeline.model_validate(settings | {"reward": reward, "prompt": {"examples": 0}})


def with_tool(text, **outcome):
    transcript = [
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "tool", "name": "add", "content": "17", "is_error": False},
        {"role": "assistant", "content": text},
    ]
    return Answer(text, [5, 6, 7], transcript=transcript, outcome=Outcome(**outcome)._asdict())


def without_tool(text):
    return Answer(text, transcript=[{"role": "assistant", "content": text}], outcome=Outcome()._asdict())


def played(*rewards, **said):
    turns = [({"role": "assistant", "content": "go"}, {"role": "user", "content": "", "reward": r}) for r in rewards]
    outcome = Outcome(sum(rewards) if rewards else None, **said)
    return Answer("go", transcript=[message for turn in turns for message in turn], outcome=outcome._asdict())


def by_environment(*answers, **entry):
    return Rubric([EnvironmentScorer(VerifierEntry(name="environment", **entry))])({}, answers)


def test_the_reward_is_the_sum_and_is_right_if_that_or_the_last_step_reaches_one():
    verdicts = by_environment(played(0.7, 0.2, 0.1), played(-0.25, 1), played(1, -0.5), played(0, 0))
    assert [each.reward for each in verdicts] == pytest.approx([1, 0.75, 0.5, 0])
    assert marks(verdicts) == [True, True, False, False]


def test_the_environments_own_word_comes_first():
    verdicts = by_environment(played(5, correct=False, feedback="Too high."), played(-3, correct=True), pass_mark=2)
    assert marks(verdicts) == [False, True]
    assert verdicts[0].feedback == "Too high."


@pytest.mark.parametrize(("mark", "expected"), [(1, [False, True, True]), (3, [False, False, True])])
def test_a_stated_pass_mark_is_for_the_sum(mark, expected):
    assert marks(by_environment(played(-0.25, 1), played(2), played(1, 2), pass_mark=mark)) == expected


@pytest.mark.parametrize("broken", [played(feedback="It raised."), played(float("nan"))])
def test_a_crash_is_no_better_than_the_worst_of_its_group(broken):
    crashed, *_ = by_environment(broken, played(-7), played(1))
    assert (crashed.reward, crashed.correct, crashed.status) == (-7, False, "error")


@pytest.mark.parametrize(
    ("listed", "settings", "expected"),
    [
        (["auto"], {"source": "w.py:Game"}, ["environment"]),
        (["format"], {"source": "w.py:Game"}, ["format", "environment"]),
        (["environment", "auto", "format"], {"source": "w.py:Game"}, ["environment", "format"]),
        (["auto"], {"environment": "w.py:Paying"}, ["environment"]),
        (["auto"], {"environment": "w.py:Board"}, ["auto"]),
    ],
)
def test_an_environments_reward_always_counts_once(listed, settings, expected):
    config = pipeline(*listed, **settings)
    assert [entry.name for entry in verifiers_of(config.tasks.entries[0], config)] == expected


def test_environment_is_refused_where_there_is_none(cli):
    with pytest.raises(InputError, match="no environment gives a reward"):
        judge_and_tasks(pipeline("environment"))
    with pytest.raises(ValidationError, match="takes no options"):
        VerifierEntry(name="environment", options={"a": 1})
    assert_refused(cli("score", write_rows([{"completion": "a"}]), "--verifier", "environment"), "episode")


def test_tasks_need_no_answers_and_the_environment_decides_beside_a_bonus():
    config = pipeline("w.py:turns", rows=[{"question": row["question"]} for row in SUMS], environment="w.py:Paying")
    judge, tasks = judge_and_tasks(config)
    verdicts = judge(tasks[0], [with_tool("a", reward=1), with_tool("a", reward=0.75)])
    assert [(each.reward, each.correct) for each in verdicts] == [(1.3, True), (1.05, False)]


@pytest.mark.slow
def test_a_reference_decides_before_an_environments_reward_does():
    judge, tasks = judge_and_tasks(pipeline("exact", environment="w.py:Paying"))
    verdicts = judge(tasks[0], [with_tool("17", reward=0), with_tool("5", reward=3)])
    assert [(each.reward, each.correct) for each in verdicts] == [(1, True), (2, False)]


def test_a_function_written_for_trl_gets_every_message_in_trls_form():
    judge, tasks = judge_and_tasks(pipeline("w.py:shows", **TOOLS))
    (verdict,) = judge(tasks[0], [with_tool("17")])
    messages = [
        {"role": "assistant", "content": "", "tool_calls": [{"type": "function", **CALL}]},
        {"role": "tool", "name": "add", "content": "17"},
        {"role": "assistant", "content": "17"},
    ]
    assert json.loads(verdict.feedback) == [messages, [5, 6, 7]]


@pytest.mark.parametrize("name", ["of_environments", pytest.param("from_keywords", marks=pytest.mark.slow)])
def test_a_function_reads_the_environments_attributes(name):
    config = pipeline(f"w.py:{name}", environment="w.py:Board")
    judge, tasks = judge_and_tasks(config)
    verdicts = judge(tasks[0], [with_tool("a", state={"reward": value}) for value in (1.0, 0.5)])
    assert [(each.reward, each.correct) for each in verdicts] == [(1, True), (0.5, False)]
    assert not [each for each in check_verifiers(config, judge, thorough=False) if each.alarm]


@pytest.mark.parametrize("name", ["correctness", "with_a_tool"])
def test_a_function_that_no_reference_alone_can_please_is_neither_refused_nor_misjudged(name):
    config = pipeline(f"w.py:{name}", **TOOLS)
    judge, tasks = judge_and_tasks(config)
    assert marks(judge(tasks[0], [with_tool("17"), with_tool("5"), without_tool("17")])) == [True, False, False]
    assert not [each for each in check_verifiers(config, judge, thorough=False) if each.alarm]


@pytest.mark.slow
def test_a_function_that_wants_text_gets_the_last_turn():
    judge, tasks = judge_and_tasks(pipeline("w.py:as_text", **TOOLS))
    verdicts = judge(tasks[0], [with_tool("17"), with_tool("5")])
    assert [(each.reward, each.correct) for each in verdicts] == [(2, True), (0, False)]
