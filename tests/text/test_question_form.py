"""New cells give the question that a file's reader gives a row with those cells."""

import json
from pathlib import Path

import pytest
from judging import write_rows

from verigrad.envs.sources.mix import files_of
from verigrad.envs.sources.row_reader import for_table
from verigrad.problems.verifiers.cells import RowError, row_of
from verigrad.text.plain_chat import how_to_ask
from verigrad.text.question_form import QuestionForm, drawn_form
from verigrad.text.settings import TextPipeline

DATA = Path(__file__).resolve().parents[1] / "data"
CASES = [case["file"] for case in json.loads((DATA / "cases/files.json").read_text()) if "rows" in case]
FILES = [*(DATA / "cases/files" / name for name in CASES), *sorted((DATA / "published").glob("*.[cjt]s*"))]
PAIR = {"question": "Premise: {first}\nClaim: {second}"}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def pipeline(source, columns=None, **prompt):
    sources = [{"name": str(source), "columns": columns or {}}]
    return TextPipeline(model={"name": "m"}, tasks={"sources": sources}, prompt=prompt)


def form_of(config):
    (file,) = files_of(config).values()
    known = [for_table(file.task(index)) for index in range(len(file.rows))]
    return QuestionForm(config, config.tasks.entries[0], known)


def rows_like(row):
    return write_rows([json.loads(json.dumps(row).replace("#", str(number))) for number in range(30)])


def task_of(form, question, cells):
    row = form.row_with(cells)
    row = form.with_question(row, question) if question else row
    form.refuse_missing(row)
    return form.task_of(row)


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.name)
def test_a_row_of_any_published_form_gives_its_own_question(path):
    config = pipeline(path)
    form = form_of(config)
    assert [task_of(form, None, row_of(task))["question"] for task in form.known] == [
        task["question"] for task in form.known
    ]
    how_to_ask(config, {path: form})


@pytest.mark.parametrize(
    ("row", "columns", "question", "cells", "wanted"),
    [
        ({"first": "a#", "second": "b#"}, PAIR, None, {"first": "{x}", "Second": "y"}, "Premise: {x}\nClaim: y"),
        ({"first": "a#", "second": "b#"}, PAIR, "y", {"first": "x"}, "Premise: x\nClaim: y"),
        ({"premise": "a#", "hypothesis": "b#"}, {}, "y", {"premise": "x"}, "x\n\ny"),
        ({"text": "a#"}, {"question": "Sort {text} now."}, "x", {}, "Sort x now."),
        ({"text": "a#"}, {"question": "Sort {text} now."}, "Sort x now.", {}, "Sort x now."),
        ({"instruction": "Translate.", "input": "a#"}, {}, "x", {}, "Translate.\n\nx"),
        ({"question": "a#", "choices": ["b#", "c#"]}, {}, "x", {"choices": "y|z"}, "x\nA. y\nB. z"),
        ({"question": "a#", "choices": ["b#", "c#"]}, {}, "x", {"choices": '["|y|", 2]'}, "x\nA. |y|\nB. 2"),
        ({"question": "a#", "choices": ["yes", "no"]}, {}, "x", {}, "x\nA. yes\nB. no"),
        ({"question": "a#", "A": "b#", "B": "c#"}, {}, "x", {"A": "y", "B": "z"}, "x\nA. y\nB. z"),
        ({"question": "a#", "distractor1": "b#", "distractor2": "c#"}, {}, "x", {"choices": "y|z"}, "x\nA. y\nB. z"),
        ({"question": {"stem": "a#", "choices": ["b#", "c#"]}}, {}, "x", {"question.choices": "y|z"}, "x\nA. y\nB. z"),
        (
            {"in": {"q": "a#", "p": "b#", "a": "#"}},
            {"question": "in.q", "context": "in.p", "answer": "in.a"},
            "x",
            {"in.p": "y"},
            "y\n\nx",
        ),
    ],
)
def test_a_question_and_cells_are_put_together_as_a_row_is(row, columns, question, cells, wanted):
    form = form_of(pipeline(rows_like(row | {"answer": "A"}), columns))
    assert task_of(form, question, cells)["question"] == wanted


def test_a_cell_that_only_some_rows_have_may_be_left_out():
    rows = [{"instruction": f"Do {n}.", "input": f"With {n}." if n % 2 else "", "output": "Done."} for n in range(30)]
    form = form_of(pipeline(write_rows(rows)))
    assert task_of(form, "Do it.", {})["question"] == "Do it."
    assert task_of(form, "Do it.", {"input": "Now."})["question"] == "Do it.\n\nNow."


def test_the_prompts_own_columns_are_shown_once_and_a_row_keeps_its_system_message():
    row = {"question": "a#", "meta": {"shop": "b#"}, "system": "c#", "answer": "A"}
    config = pipeline(rows_like(row), question="In {meta.shop}: {question}")
    task = task_of(form_of(config), "x", {"meta.shop": "y", "system": "z"})
    assert (config.prompt.asked(task), json.loads(task["messages"])[0]["content"]) == ("In y: x", "z")


@pytest.mark.parametrize(
    ("question", "cells", "words"),
    [
        ("x", {}, "made from the columns first, second. Give --column 'first=TEXT' --column 'second=TEXT'"),
        (None, {"first": "x"}, r"Give --column 'second=TEXT'\."),
        ("x", {"first": "y", "second": "z"}, "no column is left for the question"),
        ("x", {"frist": "y"}, "no column 'frist'. Did you mean 'first'?"),
    ],
)
def test_cells_that_make_no_whole_question_are_refused(question, cells, words):
    form = form_of(pipeline(rows_like({"first": "a#", "second": "b#", "answer": "A"}), PAIR))
    with pytest.raises(RowError, match=words):
        task_of(form, question, cells)


def test_a_number_is_asked_as_it_was_written():
    rows = [{"price": number + 0.25, "choices": [number, 0.5], "answer": "A"} for number in range(1, 30)]
    form = form_of(pipeline(write_rows(rows), {"question": "Half of {price}?"}))
    for cells in (
        form.cells_in('{"price": 7.50, "choices": [3.75, 2.00]}'),
        {"price": "7.50", "choices": "[3.75, 2.00]"},
    ):
        assert task_of(form, None, cells)["question"] == "Half of 7.50?\nA. 3.75\nB. 2.00"


def test_a_passage_may_be_empty_but_not_the_question():
    form = form_of(pipeline(rows_like({"context": "a#", "question": "b#", "answer": "A"})))
    assert task_of(form, None, {"context": "", "question": "x"})["question"] == "x"
    with pytest.raises(RowError, match="Give --column 'question=TEXT'"):
        task_of(form, None, {"context": "x", "question": " "})


@pytest.mark.parametrize(("asked", "cells"), [("a#", {"text": "x"}), ('{"text": "a#"}', None)])
def test_a_line_of_json_is_a_row_unless_the_questions_are_json(asked, cells):
    form = form_of(pipeline(rows_like({"text": asked, "answer": "A"})))
    assert form.cells_in('{"text": "x"}') == cells
    assert form.cells_in('{"other": "x"}') is form.cells_in("{x}") is form.cells_in("7") is None


def test_the_form_is_told_even_beside_a_long_explanation():
    config = pipeline(rows_like({"question": "a#", "choices": ["b#", "c#"], "answer": "A", "steps": "So on. " * 50}))
    advice = how_to_ask(config, {"rows": drawn_form(config, config.tasks.entries[0])})
    assert advice.endswith(r"'{question}\nA. {choice 1}\nB. {choice 2}'")


@pytest.mark.parametrize("unread", [{"context": "Then."}, {"A": "b", "B": "c"}, {"system": "Be brief."}])
def test_columns_that_the_first_release_did_not_read_are_not_asked_with(unread):
    rows = [{"question": f"Is it {n}?", "answer": "A", **unread} for n in range(3)]
    known = [{"question": row["question"], "messages": None, "row": json.dumps(row)} for row in rows]
    config = pipeline("rows.jsonl")
    form = QuestionForm(config, config.tasks.entries[0], known)
    task = task_of(form, "Is it 9?", {})
    assert (task["question"], task["messages"], how_to_ask(config, {"rows": form})) == ("Is it 9?", None, None)
