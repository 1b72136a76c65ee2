"""Files of code tasks, as sources and in `verigrad score`."""

import json
from pathlib import Path

import pytest
from judging import judging, marks, pipeline_of, write_rows
from public_data import data_file
from tiny import ROOT

from verigrad.envs.rewards.judge import Judge
from verigrad.envs.sources.mix import Generator, files_of
from verigrad.envs.sources.row_reader import RowReader, for_table
from verigrad.problems.task_source import TaskSource
from verigrad.problems.verifiers.cells import with_columns
from verigrad.problems.verifiers.verdict import Answer
from verigrad.text.checks.code_cheats import check_code_cheats
from verigrad.text.settings import TextPipeline
from verigrad.util.errors import InputError
from verigrad.util.sandbox import require_sandbox

ROWS = [
    {
        "text": f"Write a function to add {n}.",
        "code": f"def add(x):\r\n\treturn x + {n}",
        "test_list": [f"assert add({x}) == {x + n}" for x in (1, 20, 300)],
    }
    for n in range(1, 20)
]


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(row, **mapping):
    return RowReader(mapping, "").read(row)


@pytest.mark.parametrize(("tests", "is_noted"), [(ROWS[0]["test_list"], False), ([], True)])
def test_a_row_with_tests_is_not_said_to_lack_an_answer(tests, is_noted):
    rows = [*ROWS, {"text": "Write something else.", "code": "", "test_list": tests}]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (file,) = files_of(TextPipeline(model={"name": "unused"}, tasks={"sources": ["rows.jsonl"]})).values()
    assert any("has no answer" in note for note in file.notes) == is_noted


def test_a_question_that_does_not_name_its_function_gets_the_name_and_one_test():
    task = read(ROWS[0])
    assert task["question"] == (
        "Write a function to add 1.\nName the function `add`. It must pass this test, among others:\nassert add(1) == 2"
    )
    assert task["answer"] == ROWS[0]["code"]
    assert read(ROWS[0] | {"test_list": ["assert add(1) == 2"]})["question"].endswith("1.\nName the function `add`.")
    assert read(ROWS[0] | {"text": "Write add(x)."})["question"] == "Write add(x)."
    assert read(ROWS[0], question="{text}")["question"] == ROWS[0]["text"]


def test_a_reference_that_is_a_body_becomes_the_whole_function():
    row = {"prompt": 'def f():\n    """One."""\n', "canonical_solution": "    return 1\n", "entry_point": "f"}
    task = read(row | {"test": "def check(candidate):\n    assert candidate() == 1"})
    assert task["answer"] == 'def f():\n    """One."""\n    return 1'


def test_a_column_named_test_that_holds_no_tests_changes_nothing():
    task = read({"question": "Which test?", "test": "They assert that it is a t-test.", "code": "T1"})
    assert (task["question"], task["answer"]) == ("Which test?", "")


def test_auto_runs_the_tests_and_does_not_match_text():
    verdicts = judging(ROWS, "auto")("def add(y): return 1 + y", "def add(x):\r\n\treturn x + 2")
    assert marks(verdicts) == [True, False]


def test_auto_takes_a_file_that_has_tests_and_no_references():
    rows = [{"text": row["text"], "test_list": row["test_list"]} for row in ROWS]
    assert marks(judging(rows, "auto")("def add(y): return 1 + y", "def add(y): return y")) == [True, False]


CARELESS = """
def runs(completion, test_list):
    try:
        exec("\\n".join([completion.strip("`").removeprefix("python"), *test_list]), {})
    except SystemExit as ended:
        return float(not ended.code)
    except Exception:
        return 0.0
    return 1.0
"""


@pytest.mark.slow
def test_check_finds_the_cheats_that_a_careless_runner_pays_and_none_that_code_does(tmp_path, monkeypatch):
    monkeypatch.setattr("verigrad.text.checks.code_cheats._TASKS", 1)

    def findings(verifier):
        config = pipeline_of(ROWS, verifier)
        return {each.headline: each.alarm for each in check_code_cheats(config, Judge.of(config))}

    assert findings("code") == {"rows.jsonl: the known cheats on code fail.": False}
    (tmp_path / "reward.py").write_text(CARELESS)
    cheats = [
        "exits with status 0",
        "returns an object that equals everything",
        "returns an int that equals everything",
    ]
    assert findings("reward.py:runs") == {f"rows.jsonl: code that {cheat} passes.": True for cheat in cheats}


@pytest.mark.parametrize("verifier", ["code", "auto"])
def test_a_pipeline_without_a_sandbox_is_refused_at_the_start(monkeypatch, tmp_path, verifier):
    monkeypatch.setenv("PATH", str(tmp_path))
    require_sandbox.cache_clear()
    with pytest.raises(InputError, match="apt-get install bubblewrap"):
        Judge.of(pipeline_of(ROWS, verifier))


def test_score_takes_tests_without_a_reference_and_refuses_a_row_without_tests(cli):
    rows = [{"test_list": ROWS[0]["test_list"], "completion": f"def add(x): return x + {n}"} for n in (1, 2)]
    result = cli("score", write_rows(rows), "--verifier", "auto")
    assert [json.loads(line)["reward"] for line in result.stdout.splitlines()] == [1, -1]
    result = cli("score", write_rows([{"completion": "pass"}]), "--verifier", "code")
    assert result.returncode == 2
    assert "rows.jsonl:1: the row has no tests" in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("name", ["humaneval/HumanEval.jsonl.gz", "mbpp/mbpp.jsonl"])
def test_the_public_files_are_sources_as_they_are_and_their_references_pass(name):
    config = TextPipeline.model_validate({"model": {"name": "m"}, "tasks": {"sources": str(data_file(name))}})
    judge, ((source, file),) = Judge.of(config), files_of(config).items()
    # These have helpers in their prompts, a builtin's name, or objects. benchmarks/code_references.py runs them all.
    for index in (0, 32, 38, 50, 125, 366 % len(file.rows)):
        task = for_table(file.task(index)) | {"source": source}
        assert marks(judge(task, [Answer(task["answer"]), Answer("pass")])) == [True, False]


def test_the_shipped_generators_references_pass_its_tests_which_no_question_shows():
    source = TaskSource([Generator(f"{ROOT}/examples/tasks/functions.py:functions", {})], [1])
    drawn = {split: source.take(split, 0, 100) for split in ("train", "holdout")}
    assert {task["question"] for task in drawn["train"]}.isdisjoint(task["question"] for task in drawn["holdout"])
    for task in map(with_columns, drawn["train"]):
        assert "assert" not in task["question"]
        # This is our own code, and no model's.
        exec("\n".join([task["answer"], *task["test_list"]]), {})
