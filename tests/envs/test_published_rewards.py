"""Rewards of our own, in the forms of ones that have been published for TRL."""

from pathlib import Path

import pytest
from judging import SUMS, judging, marks

FUNCTIONS = r"""
import math, re, sqlite3, subprocess, sys

def text_of(completion):
    return completion[-1]["content"] if isinstance(completion, list) else completion

def box(text):
    return (re.findall(r"\\boxed\{(.*?)\}", text) or [""])[-1]

def thinks(completions, **kwargs):
    return [float(text_of(each).startswith("<think>")) for each in completions]

def reads_the_working(completions, answers, **kwargs):
    finals = [(re.findall(r"#### (\d+)", cell) or [""])[0] for cell in answers]
    return [float(box(text) == final) for text, final in zip(completions, finals)]

def two_or_minus_one(completions, ground_truth, **kwargs):
    return [2.0 if box(each[0]["content"]) == str(own) else -1.0 for each, own in zip(completions, ground_truth)]

def make_cosine(longest):
    def reward(completions, ground_truth, **kwargs):
        texts = list(map(text_of, completions))
        fresh = [(1 + math.cos(math.pi * min(1, len(text) / longest))) / 2 for text in texts]
        return [0.1 + 0.9 * f if box(t) == own else 0.9 * f - 1 for t, f, own in zip(texts, fresh, ground_truth)]
    return reward

def thought_size(completions, **kwargs):
    return [1 / (1 + abs(len(text.partition("</think>")[0]) - 30) / 30) for text in completions]

def overlap(completions, ground_truth, **kwargs):
    pairs = [(set(c.rpartition("</think>")[2].split()), set(own.split())) for c, own in zip(completions, ground_truth)]
    return [2 * len(said & own) / (len(said) + len(own)) for said, own in pairs]

def rated(completion, own):
    said = re.search(r"submit\((\d+)\)", text_of(completion))
    return {"outcome": float(bool(said) and said[1] == own), "shape": 0.25 * bool(said)}

def shape(completions, ground_truth, **kwargs):
    kwargs["log_metric"]("calls", 1)
    return [rated(*pair)["shape"] for pair in zip(completions, ground_truth, strict=True)]

def outcome(completions, ground_truth, **kwargs):
    return [rated(*pair)["outcome"] for pair in zip(completions, ground_truth, strict=True)]

def has_fence(completions, **kwargs):
    return [0.5 * ("```" in text_of(each)) for each in completions]

def test_results(completions, ground_truth, **kwargs):
    programs = [(re.findall(r"```python\n(.*?)```", text_of(each), re.S) or [""])[-1] for each in completions]
    runs = [subprocess.run([sys.executable, "-S", "-c", f"{code}\n{tests}"], capture_output=True)
            for code, tests in zip(programs, ground_truth)]
    return [float(run.returncode == 0) for run in runs]

class QueryReward:
    def __call__(self, prompts, completions, sql, setup, **kwargs):
        scores = []
        for completion, own, script in zip(completions, sql, setup):
            database = sqlite3.connect(":memory:")
            database.executescript(script)
            query = completion[0]["content"].partition("<sql>")[2].partition("</sql>")[0]
            scores.append(3.0 * (database.execute(query).fetchall() == database.execute(own).fetchall()))
        return scores

execution = QueryReward()
"""
WORKED = [{"question": row["question"], "answers": f"Add 6.\n#### {row['answer']}"} for row in SUMS]
PHRASES = [{"question": f"Describe {n}.", "answer": f"a tall tree number{n} here{n}"} for n in range(30)]
TESTED = [{"prompt": f"Write f, which adds {n}.", "ground_truth": f"assert f(1) == {n + 1}"} for n in range(2, 12)]
QUERIES = [
    {"question": f"Add {n} to x.", "sql": f"SELECT x + {n} FROM t", "setup": "CREATE TABLE t AS SELECT 1 AS x"}
    for n in range(2, 30)
]
COSINE = {"name": "r.py:make_cosine", "options": {"longest": 200}}


@pytest.mark.parametrize(
    ("rows", "verifiers", "right", "wrong"),
    [
        (WORKED, ["r.py:thinks", "r.py:reads_the_working"], ["\\boxed{17}"], ["<think></think>\\boxed{6}", "17"]),
        (SUMS, ["r.py:thinks", "r.py:two_or_minus_one"], ["\\boxed{17}"], ["<think></think>\\boxed{6}"]),
        (SUMS, [COSINE, "r.py:thinks"], ["\\boxed{17}", "So " * 80 + "\\boxed{17}"], ["\\boxed{18}"]),
        (
            PHRASES,
            ["r.py:thinks", "r.py:thought_size", "r.py:overlap"],
            ["<think>Hm.</think>a tall tree number0 here0"],
            ["<think>Hm.</think>a tall tree"],
        ),
        (SUMS, ["r.py:shape", "r.py:outcome"], ["submit(17)"], ["submit(18)", "17"]),
        (
            TESTED,
            ["r.py:has_fence", "r.py:test_results"],
            ["```python\nf = lambda x: x + 2\n```"],
            ["```python\nf = abs\n```"],
        ),
        (
            QUERIES,
            ["r.py:thinks", "r.py:execution"],
            ["<sql>SELECT 2 + x FROM t</sql>"],
            ["<sql>SELECT x FROM t</sql>", "<sql>SELEC</sql>"],
        ),
    ],
    ids=["own split", "2 or -1", "made with options", "word overlap", "shared helper", "tests", "callable object"],
)
def test_it_works_unchanged(tmp_path, monkeypatch, rows, verifiers, right, wrong):
    monkeypatch.chdir(tmp_path)
    Path("r.py").write_text(FUNCTIONS)
    assert marks(judging(rows, *verifiers)(*right, *wrong)) == [True] * len(right) + [False] * len(wrong)
