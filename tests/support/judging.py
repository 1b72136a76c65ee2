"""A judge for rows and functions of a test's own, as a run would make it."""

import csv
import json
from pathlib import Path

from verigrad.envs.rewards.judge import Judge
from verigrad.envs.sources.mix import files_of
from verigrad.envs.sources.row_reader import for_table
from verigrad.problems.verifiers.verdict import Answer
from verigrad.text.settings import TextPipeline

SUMS = [{"question": f"What is {n} plus 6?", "answer": str(n + 6)} for n in range(11, 51)]


def write_rows(rows, name="rows.jsonl"):
    with Path(name).open("w", newline="") as file:
        if name.endswith(".csv"):
            writer = csv.DictWriter(file, rows[0])
            writer.writeheader()
            writer.writerows(rows)
        else:
            file.writelines(f"{json.dumps(row)}\n" for row in rows)
    return name


def pipeline_of(rows, *verifiers, name="rows.jsonl", prompt=None, **reward):
    settings = {"model": {"name": "m"}, "tasks": {"sources": write_rows(rows, name)}, "prompt": prompt or {}}
    return TextPipeline.model_validate(settings | {"reward": {"verifiers": list(verifiers), **reward}})


def judging(rows, *verifiers, **settings):
    """A function from answers to their verdicts, for the first row or the one that `row` numbers."""
    config = pipeline_of(rows, *verifiers, **settings)
    judge, ((source, file),) = Judge.of(config), files_of(config).items()

    def verdicts(*texts, row=0):
        task = for_table(file.task(row)) | {"source": source}
        return judge(task, [Answer(text, [1] * len(text)) for text in texts])

    return verdicts


def judge_and_tasks(config):
    """A pipeline's judge, and the tasks of its one file in the file's order."""
    ((source, file),) = files_of(config).items()
    return Judge.of(config), [for_table(file.task(row)) | {"source": source} for row in range(len(file.rows))]


def marks(verdicts):
    return [verdict.correct for verdict in verdicts]
