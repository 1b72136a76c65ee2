"""A workspace with a user's own task files and reward functions."""

from pathlib import Path

from tiny import tiny_settings, write_pipelines

REWARDS = """
def has_an_e(completion, letter):
    return letter in completion

def substring(completion, answer):
    return answer in completion

def starts(completion, answer):
    return completion.startswith(answer)

def is_part(completion, answer):
    return bool(completion) and completion in answer

def fussy(completion, answer):
    return int(completion) == int(answer) + 1

def generous(completion):
    return 1
"""
OWN = {"tasks": {"sources": "sums.csv"}, "reward": {"verifiers": "mine.py:has_an_e"}, "prompt": {"examples": 1}}


def write_sums(count, name="sums.csv"):
    rows = (f"Is it {n} + 10?,{n + 10},e\n" for n in range(count))
    Path(name).write_text("".join(["question,answer,letter\n", *rows]))


def write_own_tasks(model_folder):
    """Into the current folder, with the pipeline `own`."""
    write_sums(20)
    write_sums(500, "many.csv")
    Path("mine.py").write_text(REWARDS)
    write_pipelines(Path(), own=tiny_settings(model_folder, **OWN))
