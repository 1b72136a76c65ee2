"""The commands that need no training, run as a user would."""

import json
import os
import socket

import pytest
from tiny import assert_refused, command, tiny_settings

from verigrad.cli.standalone import print_verdicts
from verigrad.problems import FAMILIES
from verigrad.util.errors import InputError

ROW = {"id": "a", "category": "propositional", "question": "If Amy is calm, so is Ben. Amy is calm. What follows?"}
LINES = [json.dumps(ROW | {"completion": completion}) for completion in ("Ben is calm.", "Ben is not calm.", "")]


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


@pytest.mark.parametrize("family", FAMILIES)
def test_printed_tasks_pass_with_their_own_answers(family):
    tasks = json_lines(command("tasks", family, "--count", 7, "--difficulty", 4, "--split", "holdout").stdout)
    assert [(list(task), task["category"], task["difficulty"]) for task in tasks] == [
        (["id", "question", "answer", "category", "difficulty"], family, 4)
    ] * 7
    answered = "".join(json.dumps(task | {"completion": task["answer"]}) + "\n" for task in tasks)
    verdicts = json_lines(command("score", "-", input=answered).stdout)
    assert [(row["id"], row["reward"], row["status"]) for row in verdicts] == [(task["id"], 1, "ok") for task in tasks]


@pytest.fixture
def score(tmp_path, capsys):
    def score(content, verifier=None):
        path = tmp_path / "rows.jsonl"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        print_verdicts(path, [verifier] if verifier else [], [], [], 10, steps=False)
        return json_lines(capsys.readouterr().out)

    return score


def test_score_with_auto_takes_the_rows_family_or_else_exact(score):
    other = json.dumps({"category": "film", "answer": "007", "completion": "007"})
    assert [row["correct"] for row in score("\n".join([*LINES, other]), "auto")] == [True, False, False, True]


def test_score_tells_right_wrong_and_malformed_apart(score):
    verdicts = score("\n".join(LINES))
    assert [(row["reward"], row["correct"], row["status"]) for row in verdicts] == [
        (1, True, "ok"),
        (-1, False, "ok"),
        (-1, False, "malformed"),
    ]
    assert "Counter-example" in verdicts[1]["feedback"]


@pytest.mark.parametrize(
    "content",
    [
        "\r\n\r\n".join(LINES).encode("utf-8-sig"),
        "\n".join(LINES).encode("utf-16"),
        json.dumps([json.loads(line) for line in LINES], indent=2),
        "\n".join(LINES).replace('"question"', '"Question "').replace("propositional", "Propositional"),
    ],
    ids=["windows", "utf-16", "array", "letter case"],
)
def test_score_reads_a_file_saved_another_way_like_a_clean_one(score, content):
    assert score(content) == score("\n".join(LINES))


def test_a_question_that_the_verifier_cannot_read_is_an_error_and_not_right():
    result = command("score", "-", input=json.dumps(ROW | {"question": "Why?", "completion": "Ben is calm."}))
    assert [(row["status"], row["reward"]) for row in json_lines(result.stdout)] == [("error", -1)]
    assert "failed on 1 of 1 rows" in result.stderr


def test_a_number_in_a_row_is_compared_as_it_was_written(score):
    verdicts = score('{"answer": 1.50, "completion": "1.50"}\n{"answer": "12", "completion": 12}', "exact")
    assert [row["correct"] for row in verdicts] == [True, True]


@pytest.mark.parametrize(
    ("second_line", "message"),
    [
        ("{oops}", "is not valid JSON"),
        ('"text"', "expected a JSON object"),
        (json.dumps(ROW), "there is no column 'completion'"),
        (json.dumps(ROW | {"completion": None}), "'completion' should be text, not null"),
        (json.dumps(ROW | {"completion": "", "category": "movment"}), "Did you mean 'movement'"),
        ('{"a":' * 100_000, "nested too deeply"),
    ],
    ids=lambda text: text[:20],
)
def test_score_names_the_line_of_a_bad_row(score, second_line, message):
    with pytest.raises(InputError, match=rf"rows\.jsonl:2: .*{message}"):
        score(f"{LINES[0]}\n{second_line}\n")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["tasks", "sylogism"], "Did you mean 'syllogism'?"),
        (["tasks", "syllogism", "--difficulty", "6"], "--difficulty"),
        (["score", "nothing.jsonl"], "nothing.jsonl: cannot be read"),
        (["score", "-", "--verifier", "exakt"], "Did you mean 'exact'?"),
        (["run", "quickstrat"], "Did you mean 'quickstart'?"),
        (["run", "quickstart", "--set", "sead=1"], "Did you mean 'seed'?"),
        (
            ["run", "quickstart", "--set", "model.name=verigrad/no-such-model"],
            "'verigrad/no-such-model' is not a folder",
        ),
        (["run", "quickstart", "--set", "model.name=docs"], "has no config.json"),
    ],
)
def test_bad_input_exits_with_2_and_writes_nothing(arguments, words, tmp_path):
    out = ["--out", tmp_path / "run"] if arguments[0] == "run" else []
    assert_refused(command(*arguments, *out), words)
    assert not list(tmp_path.iterdir())


def test_run_outside_a_workspace_says_so(tmp_path):
    assert_refused(command("run", "quickstart", cwd=tmp_path), "no pipelines.yaml")


def test_a_configured_prefect_server_that_is_down_is_named(tmp_path, model_folder):
    (tmp_path / "pipelines.yaml").write_text(json.dumps({"pipelines": {"tiny": tiny_settings(model_folder)}}))
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        settings = {"PREFECT_API_URL": f"http://127.0.0.1:{reserved.getsockname()[1]}/api"}
        result = command("run", "tiny", cwd=tmp_path, env=os.environ | settings)
    assert (result.returncode, "Traceback" in result.stderr) == (1, False)
    assert "does not answer" in result.stderr
