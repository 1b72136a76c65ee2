"""Task files, through `verigrad tasks`, and the splits and mixes that they give."""

import csv
import io
import json
import re
import zipfile
from collections import Counter
from datetime import date
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from public_data import data_file
from tiny import assert_refused

from verigrad.envs.formats import json_rows
from verigrad.envs.sources.mix import task_source
from verigrad.envs.sources.row_reader import RowReader
from verigrad.text.settings import TextPipeline
from verigrad.text.splits import draw_split
from verigrad.util.errors import InputError

HEADER = ["id", "question", "correct_answer", "reasoning_steps", "difficulty", "category", "hint"]
CELLS = [
    ["1", 'Bond, "James"; his number?', "007", "He is an agent.\nIt has zeros.", "easy", "film", "x"],
    ["2", "Sodium's symbol, in capitals?", "NA", "Natrium.", "Medium", "café", ""],
    ["3", "Half of 3, to 2 places?", "1.50", "Divide.", "hard", "maths", "y"],
]
ROWS = [dict(zip(HEADER, cells, strict=True)) for cells in CELLS]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)


def as_csv(rows=(HEADER, *CELLS), **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows(rows)
    return text.getvalue()


def as_xlsx(rows, formats=(), others=()):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for cell, number_format in dict(formats).items():
        book.active[cell].number_format = number_format
    for title, cells in dict(others).items():
        book.create_sheet(title, 0).append(cells)
    book.save(saved := io.BytesIO())
    return saved.getvalue()


def as_parquet(rows):
    pq.write_table(pa.Table.from_pylist(rows), saved := io.BytesIO())
    return saved.getvalue()


def numbered(count, start=0):
    return as_csv([["question", "answer"], *([f"What follows {n}?", n + 1] for n in range(start, start + count))])


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def show(cli):
    def show(name, content=None, *options):
        if content is not None:
            Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return cli("tasks", name, *options)

    return show


@pytest.fixture
def read(show):
    def read(*arguments):
        result = show(*arguments)
        assert result.returncode == 0, result.stderr
        return [json.loads(line) for line in result.stdout.splitlines()]

    return read


def pipeline(*sources, **sections):
    return TextPipeline.model_validate({"model": {"name": "m"}, "tasks": {"sources": list(sources)}, **sections})


def test_the_long_form_is_read_whole_and_its_answers_stay_text(read):
    tasks = read("a.csv", as_csv())
    assert [(task["answer"], task["difficulty"]) for task in tasks] == [("007", 1), ("NA", 2), ("1.50", 3)]
    assert tasks[0] == {
        **{name: ROWS[0][name] for name in ("id", "question", "category", "reasoning_steps", "hint")},
        "answer": "007",
        "difficulty": 1,
        "split": tasks[0]["split"],
    }


NUMBER_CELLS = [
    [int(cells[0]), cells[1], answer, *cells[3:]] for cells, answer in zip(CELLS, (7, "NA", 1.5), strict=True)
]
FORMS = {
    "semicolons.csv": as_csv(delimiter=";"),
    "tabs.tsv": as_csv(delimiter="\t"),
    "tabs.csv": as_csv(delimiter="\t").encode("utf-16"),
    "pipes.txt": as_csv(delimiter="|"),
    "excel.csv": ("sep=;\r\n" + as_csv(delimiter=";", lineterminator="\r\n")).encode("utf-8-sig"),
    "windows.csv": as_csv().encode("cp1252"),
    "case.csv": as_csv([[f" {name.replace('_', ' ').title()}" for name in HEADER], *CELLS]),
    "titled.csv": as_csv([["Question", ""], ["Quiz; of 2026"], [], HEADER, CELLS[0], [""] * 7, *CELLS[1:], []]),
    "indexed.csv": as_csv([[index, *cells] for index, cells in zip(["", 0, 1, 2], [HEADER, *CELLS], strict=True)]),
    "joined.csv": as_csv([HEADER, CELLS[0]]) + "\ufeff" + as_csv([HEADER, *CELLS[1:]]),
    "lines.jsonl": LINES,
    "lines.json": "\n" + LINES.replace("\n", "\r\n\r\n"),
    "array.json": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "questions": ROWS}),
    "number.jsonl": LINES.replace('"1.50"', "1.50").replace('"id": "1"', '"id": 1'),
    "listed.jsonl": LINES.replace('"He is an agent.\\nIt has zeros."', '["He is an agent.", "It has zeros."]'),
    "python.csv": as_csv([HEADER, [*CELLS[0][:3], CELLS[0][3].split("\n"), *CELLS[0][4:]], *CELLS[1:]]),
    "table.parquet": as_parquet(ROWS),
    "text.xlsx": as_xlsx([["A quiz"], [], HEADER, *CELLS], others={"Notes": ["Topic"]}),
    "formatted.xlsx": as_xlsx([HEADER, *NUMBER_CELLS], formats={"C2": "000", "C4": "#,##0.00_);(#,##0.00)"}),
}


@pytest.mark.parametrize("name", FORMS)
def test_a_file_saved_another_way_gives_the_same_tasks(read, name):
    assert read(name, FORMS[name]) == read("clean.csv", as_csv())


def test_json_reads_the_same_wherever_a_piece_of_the_file_ends(read, monkeypatch):
    clean = read("clean.csv", as_csv())
    for size in (1, 7, 50):
        monkeypatch.setattr(json_rows, "_CHUNK", size)
        assert read(f"{size}.json", json.dumps(ROWS, indent=size) + " " * size) == clean


STRICT = rb"http://purl.oclc.org/ooxml/\1/"


@pytest.mark.parametrize(
    ("written", "otherwise"),
    [
        (b"^", b""),
        (rb"http://schemas.openxmlformats.org/(spreadsheetml|officeDocument)/2006/", STRICT),
        (b"</fills>", b"<fill/></fills>"),
        (b"<pageMargins", b'<pageSetup orientation="sideways"/><pageMargins'),
    ],
    ids=["usual", "Strict Open XML", "a faulty style", "a faulty print setting"],
)
def test_a_workbooks_cells_are_read_as_the_sheet_shows_them(read, written, otherwise):
    cells = [18, 0.1 + 0.2, date(2020, 1, 2), True, 1e-7, 7]
    rows = [[], ["question", "answer"], *zip("abcdef", cells, strict=True)]
    changed = io.BytesIO()
    changes = 0
    with zipfile.ZipFile(io.BytesIO(as_xlsx(rows, {"B8": "000"}))) as book, zipfile.ZipFile(changed, "w") as copy:
        for member in book.namelist():
            xml, count = re.subn(written, otherwise, book.read(member))
            copy.writestr(member, xml)
            changes += count
    assert changes
    answers = [task["answer"] for task in read("a.xlsx", changed.getvalue())]
    assert answers == ["18", "0.3", "2020-01-02", "TRUE", "0.0000001", "007"]


def test_a_row_that_looks_like_a_better_header_is_still_a_row(read):
    assert [task["question"] for task in read("a.csv", "question,Antwort\na,b\nproblem,solution\n")] == ["a", "problem"]


@pytest.mark.parametrize("choices", [["x", "y"], "x | y", "['A. x', 'B) y']", {"text": ["x", "y"], "label": [1, 2]}])
def test_choices_join_the_question(read, choices):
    assert read("a.json", json.dumps({"question": "Which?", "choices": choices}))[0]["question"] == "Which?\nA. x\nB. y"


def test_parquet_values_read_as_they_were_written(read):
    values = [pa.array([0.1], pa.float32()), pa.array([b"12"]), pa.array([{"on": date(2020, 1, 2)}])]
    found = []
    for index, answer in enumerate(values):
        pq.write_table(pa.table({"question": ["Q"], "answer": answer}), f"{index}.parquet")
        found.append(read(f"{index}.parquet")[0]["answer"])
    assert found == ["0.1", "12", '{"on": "2020-01-02"}']


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.tsv", 'question\tanswer\n"Why\t1\nSize 5"\t2\n', "a.tsv:2: a quoted cell runs over lines with tabs"),
        ("a.csv", "frage,antwort\nproblem,x\ny,z\n", "a.csv:2: is taken as the header"),
        ("a.csv", "question,answer,split\nx,y,test\n", "every row is marked for holdout"),
        ("a.csv", "question,answer,difficulty\nx,y,meduim\n", "a.csv:2: the difficulty is not"),
        ("a.csv", "question,answer\nCaf\u00e9?,y\n".encode("cp1252"), "is read as cp1252"),
    ],
    ids=range(5),
)
def test_a_doubtful_reading_is_reported(show, name, content, words):
    assert words in show(name, content).stderr


def test_near_twins_share_a_split_but_not_an_id(read):
    tasks = read("a.csv", "question,answer\nIs a?,1\nIs A?,2\nIs  a?,3\n")
    assert (len({task["id"] for task in tasks}), len({task["split"] for task in tasks})) == (3, 1)


def test_tabs_without_quoting_keep_their_quotation_marks(read):
    assert read("a.tsv", 'question\tanswer\n"Hi" means?\thello\n')[0]["question"] == '"Hi" means?'


def test_trls_prompt_and_chat_forms(read):
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Two?"}]
    reply = {"role": "assistant", "content": "2"}
    forms = [{"prompt": "Two?", "solution": "2"}, {"prompt": chat, "completion": [reply]}, {"messages": [*chat, reply]}]
    tasks = [read(f"{index}.jsonl", json.dumps(row))[0] for index, row in enumerate(forms)]
    assert [(task["question"], task["answer"], task.get("messages")) for task in tasks] == [
        ("Two?", "2", None),
        ("Two?", "2", chat),
        ("Two?", "2", chat),
    ]


def test_a_worked_solution_gives_its_final_answer(read):
    gsm8k = read("a.jsonl", json.dumps({"question": "Q", "answer": "500 * 2 = <<500*2=1000>>1000\n#### 1,000"}))[0]
    assert (gsm8k["answer"], gsm8k["reasoning_steps"]) == ("1,000", "500 * 2 = <<500*2=1000>>1000")
    row = {"problem": "Q", "level": "Level 4", "type": "Algebra", "solution": "So $\\boxed{\\frac{1}{\\{2\\}}}$."}
    math = read("b.jsonl", json.dumps(row))[0]
    assert (math["answer"], math["difficulty"], math["category"]) == ("\\frac{1}{\\{2\\}}", 4, "Algebra")


def test_a_mapping_may_name_a_column_reach_inside_one_or_join_several(read):
    row = {"Text A": "Why", "b": "not", "gold": {"value": "y"}, "options": ["x", "y"]}
    (task,) = read("a.json", json.dumps(row), "--column", "question={text a} {b}?", "--column", "answer=gold.value")
    assert (task["question"], task["answer"]) == ("Why not?\nA. x\nB. y", "B")


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.csv", "question,prompt\nx,y\n", "a.csv:2: both 'question' and 'prompt' could be the question"),
        ("a.csv", "frage,antwort\nx,y\n", "no column is the question. The columns are: frage, antwort"),
        ("a.csv", "question,answer,answer\nx,y,z\n", "a.csv:1: the header names 'answer' twice"),
        ("a.csv", "question,answer\nx,1\nHalf of 3,000?,1500\n", "a.csv:3: the row has 3 cells"),
        ("a.csv", 'question,answer\n"x,1\ny,2\n', "a.csv:2: a quoted cell is not closed"),
        ("a.csv", "question,answer\nx,1\n,2\n", "a.csv:3: the question is empty"),
        ("a.csv", "question,choices\nx,['a' 'b']\n", "a.csv:2: the choices should be a list"),
        ("a.csv", "\x1b[2J,b\n" + "x,y\n" * 99, "The columns are: \\x1b[2J, b"),
        ("a.csv", "question,answer\n", "a.csv: has no rows"),
        ("a.csv", b"\x1f\x8b\x08", "a.csv: is compressed"),
        ("a.csv", b"ab\x00\x01", "a.csv: is not text"),
        ("a.jsonl", LINES + '{"question": "x",\n{"question": "y"}\n', "a.jsonl:5: is not valid JSON"),
        ("a.jsonl", '{"question": "\\ud83d"}', "a.jsonl:1: the row holds half of a character"),
        ("a.jsonl", '{"question": {"0": "x"}}', "a.jsonl:1: the question should be text"),
        ("a.json", json.dumps({"train": ROWS, "test": ROWS}), "holds several lists of rows (train, test)"),
        ("a.parquet", as_parquet(ROWS)[:-20], "a.parquet: is not a readable Parquet file"),
        ("a.xlsx", as_xlsx([HEADER])[:-20], "a.xlsx: is not a readable xlsx workbook"),
        ("a.xlsx", as_xlsx([HEADER], others={"Old": HEADER}), "the sheets Old, Sheet all hold tasks"),
        ("missing.csv", None, "missing.csv: there is no such file"),
    ],
    ids=lambda value: value[-30:] if isinstance(value, str) else "",
)
def test_a_fault_is_named_with_its_place(show, name, content, words):
    assert_refused(show(name, content), words)


def test_a_data_sets_folder_keeps_its_splits_and_its_text(read):
    import datasets

    Path("plain").mkdir()
    Path("plain/train.csv").write_text(numbered(80))
    Path("plain/test.csv").write_text("question,answer\nHis number?,007\n")
    tasks = read("plain")
    assert [task["answer"] for task in tasks if task["split"] == "holdout"] == ["007"]
    assert {task["split"] for task in tasks} == {"train", "validation", "holdout"}

    parts = {"train": tasks[:80], "test": tasks[80:]}
    tables = {
        name: datasets.Dataset.from_list(rows).select_columns(["question", "answer"]) for name, rows in parts.items()
    }
    datasets.DatasetDict(tables).save_to_disk("saved")
    assert read("saved") == tasks


def test_a_split_column_holds_in_a_folder_too(read):
    marked = ["train", "validation", "test"] * 20
    Path("folder").mkdir()
    Path("folder/rows.csv").write_text(
        as_csv([["question", "answer", "split"], *zip(range(60), marked, marked, strict=True)])
    )
    assert [task["split"] for task in read("folder")] == ["train", "validation", "holdout"] * 20

    Path("folder/rows.csv").rename("folder/train.csv")
    Path("folder/test.csv").write_text("question,answer,split\nHis number?,007,train\n")
    assert [task["split"] for task in read("folder") if task["answer"] == "007"] == ["holdout"]


def test_a_data_set_by_name_comes_through_the_hubs_own_cache(read, monkeypatch, tmp_path):
    from huggingface_hub import constants

    repository, commit = tmp_path / "datasets--someone--quiz", "a" * 40
    for subset in ("main", "other"):
        (folder := repository / "snapshots" / commit / subset).mkdir(parents=True)
        (folder / "train.parquet").write_bytes(as_parquet([{"question": subset, "answer": "007"}]))
    configs = [{"config_name": name, "data_files": f"{name}/train.parquet"} for name in ("main", "other")]
    (folder.parent / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert [task["question"] for task in read("someone/quiz", None, "--subset", "other")] == ["other"]


@pytest.mark.parametrize(
    ("name", "count", "options"),
    [
        ("gsm8k/test.jsonl", 1319, []),
        ("gsm8k/train.jsonl", 2000, []),
        ("gsm8k/model_solutions.jsonl", 400, []),
        ("math500/test.parquet", 500, []),
        ("aime2024/test.parquet", 30, []),
        ("neubaroco/NeuBAROCO_NLI.tsv", 790, ["question={premises_en} So: {hypothesis_en}"]),
        (
            "blimp/distractor_agreement_relational_noun.jsonl",
            1000,
            ["question=one_prefix_prefix", "answer=one_prefix_word_good"],
        ),
    ],
)
def test_every_public_task_set_reads_whole(read, name, count, options):
    tasks = read(data_file(name), None, *(f"--column={option}" for option in options))
    assert len(tasks) == count
    assert all(task["question"] and 0 < len(task["answer"]) < 60 for task in tasks)


def test_a_row_keeps_its_split_as_the_file_grows_and_is_shuffled(read):
    small = {task["question"]: task["split"] for task in read("small.csv", numbered(400))}
    header, *lines = numbered(4000).splitlines(keepends=True)
    large = {task["question"]: task["split"] for task in read("large.csv", "".join([header, *reversed(lines)]))}
    assert small.items() <= large.items()
    assert Counter(large.values()) == pytest.approx({"train": 3000, "validation": 500, "holdout": 500}, abs=70)


def test_repeats_and_leaks_are_reported_and_left_out(show):
    rows = ["Why?,a,train", "How?,b,train", "How?,b,train", "How?,c,train", "why? ,a,test"]
    result = show("a.csv", "\n".join(["question,answer,split", *rows]))
    assert "a.csv:2: the question would leak: it is also in a held-back split, at a.csv:6." in result.stderr
    assert "a.csv:4: the question repeats that of a.csv:3." in result.stderr
    assert "a.csv:5: the question repeats that of a.csv:3, with another answer." in result.stderr
    splits = [json.loads(line)["split"] for line in result.stdout.splitlines()]
    assert (splits[0], splits[1] is None, splits[2:]) == (None, False, [None, None, "holdout"])


def test_a_holdout_file_is_kept_out_of_every_source(caplog):
    for name, content in {"a.csv": numbered(100), "b.csv": numbered(100, 100), "test.csv": numbered(20, 90)}.items():
        Path(name).write_text(content)
    source = task_source(pipeline({"name": "a.csv", "holdout": "test.csv"}, "b.csv"))
    held = {f"What follows {n}?" for n in range(90, 110)}
    assert held <= {task["question"] for task in source.take("holdout", 0, 1000)}
    assert held.isdisjoint(task["question"] for split in ("train", "validation") for task in source.take(split, 0, 999))
    assert all(f"{name}.csv:" in caplog.text for name in "ab")


def test_sources_mix_by_weight_from_any_position():
    Path("a.csv").write_text(numbered(50))
    source = task_source(pipeline({"name": "a.csv", "weight": 1.5}, {"name": "movement", "weight": 0.5}))
    tasks = source.take("train", 0, 400)
    for start in (0, 13, 101):
        assert Counter(task["source"] for task in tasks[start : start + 8]) == {"a.csv": 6, "movement": 2}
        assert source.take("train", 0, 8, start=start) == tasks[start : start + 8]


def test_training_sees_every_row_once_before_any_twice():
    Path("a.csv").write_text(numbered(50))
    source = task_source(pipeline("a.csv"))
    size = source.sources[0].sizes()["train"]
    ids = [task["id"] for task in source.take("train", 0, 2 * size)]
    assert sorted(ids[:size]) == sorted(ids[size:]) == sorted(set(ids))
    assert ids[:size] != ids[size:]


@pytest.mark.parametrize(("verifier", "needs_one"), [("auto", True), ("math", True), ("format", False)])
def test_a_row_without_an_answer_is_left_out_if_a_verifier_needs_one(verifier, needs_one):
    Path("a.csv").write_text(
        "question,answer\nIs it 0?,\nAnd this?, \n" + "".join(f"Is it {n}?,{n}\n" for n in range(30))
    )
    (file,) = task_source(pipeline("a.csv", reward={"verifiers": verifier})).sources
    kept = [file.task(index) for split in file.sizes() for index in file.rows_in(split)]
    if needs_one:
        assert sorted(int(task["answer"]) for task in kept) == list(range(30))
        assert file.notes == [
            "a.csv:2: the row has no answer to score against, so it is left out. Rows like this: 2 of 32."
        ]
    else:
        assert "And this?" in [task["question"] for task in kept]


def test_a_file_that_cannot_serve_is_refused():
    Path("a.csv").write_text("question,answer\nNo answer?,\nNor here?,\n")
    with pytest.raises(InputError, match=r"a\.csv: no row has an answer, which the auto verifier needs"):
        task_source(pipeline("a.csv"))
    Path("b.csv").write_text(numbered(2))
    with pytest.raises(InputError, match=r"b\.csv: no row is in the holdout split"):
        draw_split(pipeline("b.csv"), "holdout")


GENERATORS = """
import random

def sums(rng, level):
    a, b = rng.randrange(30 * level), rng.randrange(30)
    return {"question": f"{a} + {b}?", "answer": a + b, "terms": [a, b]}

def unseeded(rng):
    return "x", random.random()

def broken(rng):
    return 1 / 0
"""


def test_a_generator_gives_seeded_tasks_in_separate_splits(read):
    Path("mine.py").write_text(GENERATORS)
    train, holdout = (read("mine.py:sums", None, "--count", 100, "--split", split) for split in ("train", "holdout"))
    assert train[:10] == read("mine.py:sums")
    assert {task["question"] for task in train}.isdisjoint(task["question"] for task in holdout)
    assert [(task["answer"], task["difficulty"]) for task in train[:5]] == [
        (str(sum(task["terms"])), level) for level, task in enumerate(train[:5], start=1)
    ]


def test_a_generator_never_makes_a_question_that_a_file_holds_back():
    Path("mine.py").write_text(GENERATORS)
    Path("a.csv").write_text(numbered(30))
    Path("test.csv").write_text(as_csv([["question", "answer"], *([f"{n} + 1?", n + 1] for n in range(30))]))
    source = task_source(pipeline({"name": "a.csv", "holdout": "test.csv"}, "mine.py:sums"))
    questions = {task["question"] for task in source.take("train", 0, 2000)}
    assert questions.isdisjoint(f"{n} + 1?" for n in range(30))
    assert not questions.isdisjoint(f"{n} + 2?" for n in range(30))


@pytest.mark.parametrize(
    ("function", "words"),
    [("unseeded", "different tasks for one seed"), ("broken", "mine.py:12: ZeroDivisionError"), ("sum", "'sums'?")],
)
def test_a_faulty_generator_is_named(show, function, words):
    Path("mine.py").write_text(GENERATORS)
    assert_refused(show(f"mine.py:{function}"), words)


def test_the_answers_cell_is_given_as_it_was_written():
    reader = RowReader({}, "general")
    assert reader.answer_as_written({"question": "Q", "answer": "2 + 2\n#### 4"}) == "2 + 2\n#### 4"
    assert reader.answer_as_written({"question": "Q"}) is None
