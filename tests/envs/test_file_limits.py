"""A file past a limit is refused before its memory is spent, in every format, and one within the limits is read."""

import bz2
import functools
import gzip
import json
import lzma
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tiny import assert_refused, tiny_settings, write_pipelines

from verigrad.envs.formats import json_rows
from verigrad.envs.formats.any_file import read_rows
from verigrad.envs.formats.limits import MAX_CELL, MAX_DEPTH, MAX_ROWS
from verigrad.envs.sources.columns import header_score
from verigrad.envs.sources.locate import locate
from verigrad.util.errors import InputError

# Arrow reserves address space that it never touches, so the cap is above the 1 GB that the peak is held to.
CAPPED = """
import atexit, pathlib, resource
resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
atexit.register(lambda: pathlib.Path("status").write_text(pathlib.Path("/proc/self/status").read_text()))
from verigrad.cli.main import main
main()
"""
LONG = "ab " * 2**20
CELL = "a cell is over the limit of 4 MiB"
ROWS = "has more than the limit of 5,000,000 rows"
TEXT = "expands to more than the limit of 256 MiB"
VALUES = "expands to more than the limit of 10,000,000 values"
EQUAL_ROWS = "expands to more than the limit of 500,000 rows for a source of its size. If it is meant to, save it as"
DEEP = "the row is nested too deeply: the limit is 100 levels"
COLUMNS = "the row has more than the limit of 16,384 columns"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def capped(*arguments):
    if sys.platform != "linux":
        pytest.skip("only Linux caps a process's memory")
    result = subprocess.run([sys.executable, "-c", CAPPED, *arguments], capture_output=True, text=True)
    assert result.returncode in (0, 2), result.stderr[-2000:]
    assert int(Path("status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 < 10**9
    return result


def rows_of(name):
    return [row for _, row in read_rows(Path(name), functools.partial(header_score, {}))]


def text(name, *parts):
    """A part may be a text with its number of repeats. Each repeat is compressed once, and the streams are joined."""
    pack = {".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress}.get(Path(name).suffix, bytes)
    with Path(name).open("wb") as file:
        for part in parts:
            piece, times = part if isinstance(part, tuple) else (part, 1)
            file.write(pack(piece.encode()) * times)


def repeated(value, times):
    return pa.DictionaryArray.from_arrays(np.zeros(times, np.int32), pa.array([value]))


def one_list(items):
    return pa.ListArray.from_arrays([0, len(items)], items)


def run(value, times):
    return pa.RunEndEncodedArray.from_arrays([times], pa.array([value]))


def views(value, times):
    _, view, data = pa.array([value], pa.string_view()).buffers()
    return pa.Array.from_buffers(pa.string_view(), times, [None, pa.py_buffer(view.to_pybytes() * times), data])


def columnar(name, question, batches=1, **options):
    table = pa.table({"question": question})
    if name.endswith(".parquet"):
        options = {"store_schema": False, "dictionary_pagesize_limit": 2**30, "write_statistics": False} | options
        writer = pq.ParquetWriter(name, table.schema, compression="zstd", **options)
    else:
        writer = pa.ipc.new_stream(name, table.schema, options=pa.ipc.IpcWriteOptions(compression="zstd"))
    with writer:
        for _ in range(batches):
            writer.write_table(table, len(table))


def deltas(name):
    question = pa.chunked_array([pa.array([LONG])] * 150)
    columnar(name, question, use_dictionary=False, column_encoding="DELTA_BYTE_ARRAY", data_page_size=2**30)


def workbook(name, *more_rows, shared="s"):
    """One task under a header, and then rows in XML. Shared text number 0 is `shared`."""
    openpyxl.Workbook().save("empty.xlsx")
    space = 'xmlns="http://schemas.openxmlformats.org/spreadsheetml/2006/main"'
    table = "".join(f"<si><t>{each}</t></si>" for each in (shared, "question", "answer", "Why?", "one_x000D_two"))
    top = [row(1, A=1, B=2), row(2, A=3, B=4)]
    own = {
        "xl/sharedStrings.xml": [f"<sst {space}>{table}</sst>"],
        "xl/worksheets/sheet1.xml": [f"<worksheet {space}><sheetData>", *top, *more_rows, "</sheetData></worksheet>"],
    }
    kind = "application/vnd.openxmlformats-officedocument.spreadsheetml.sharedStrings+xml"
    listed = f'<Override PartName="/xl/sharedStrings.xml" ContentType="{kind}"/></Types>'
    with zipfile.ZipFile("empty.xlsx") as empty, zipfile.ZipFile(name, "w", zipfile.ZIP_DEFLATED) as book:
        for member in {*empty.namelist(), *own}:
            with book.open(member, "w") as file:
                for part in own.get(member) or [empty.read(member).decode().replace("</Types>", listed)]:
                    file.write(part.encode())


def row(number, **cells):
    """A cell is the number of a shared text, or a text of its own."""
    kinds = {int: 't="s"><v>{}</v>', str: 't="inlineStr"><is><t xml:space="preserve">{}</t></is>'}
    inner = (f'<c r="{column}{number}" {kinds[type(cell)].format(cell)}</c>' for column, cell in cells.items())
    return f'<row r="{number}">{"".join(inner)}</row>'


def nested(levels):
    return '{"question": "q", "answer": ' + "[" * levels + "]" * levels + "}\n"


def header(columns):
    return ",".join(["question", *(f"c{number}" for number in range(1, columns))]) + "\n"


# By a file's name, what writes it and what follows its name in the message.
QUICK = {
    "dictionary.parquet": (lambda name: columnar(name, repeated(LONG, 1000)), f": column 'question': {TEXT}"),
    "rows.parquet": (lambda name: columnar(name, repeated("q", MAX_ROWS + 1)), f": {ROWS}"),
    "emoji.parquet": (lambda name: columnar(name, repeated("😀" + LONG, 80)), f": column 'question': {TEXT}"),
    "equal.parquet": (lambda name: columnar(name, repeated("q", 4_900_000)), f": {EQUAL_ROWS}"),
    "runs.arrow": (lambda name: columnar(name, run(LONG, 1000)), f": {TEXT}"),
    "shared.xlsx": (
        lambda name: workbook(name, *(row(number, A=0) for number in range(3, 1000)), shared=LONG),
        f":88: {TEXT}",
    ),
    "far.xlsx": (
        lambda name: workbook(name, row(2 * 10**9, A="x")),
        ":2000000000: the row is past the limit of 5,000,000 rows",
    ),
    "cell.jsonl": (lambda name: text(name, '{"question": "', (LONG, 7), '"}'), f":1: {CELL}"),
}
SLOW = {
    "emoji.arrow": (lambda name: columnar(name, run("😀" + LONG, 80)), f": {TEXT}"),
    "emoji.csv.xz": (lambda name: text(name, "question\n", (f"😀{LONG}\n", 80)), f": {TEXT}"),
    "emoji.jsonl.xz": (lambda name: text(name, (json.dumps({"question": "😀" + LONG}) + "\n", 80)), f": {TEXT}"),
    "emoji.xlsx": (
        lambda name: workbook(name, *(row(number, A=0) for number in range(3, 80)), shared="😀" + LONG),
        f":24: {TEXT}",
    ),
    "equal.arrow": (lambda name: columnar(name, run("q", 4_900_000)), f": {EQUAL_ROWS}"),
    "equal.csv.gz": (lambda name: text(name, "question\n", ("q\n" * 100_000, 49)), f": {EQUAL_ROWS}"),
    "cell.parquet": (lambda name: columnar(name, ["q", LONG * 7]), f":2: in column 'question', {CELL}"),
    "page.parquet": (lambda name: columnar(name, [LONG * 70]), f": column 'question': from record 1 on, {CELL}"),
    "pages.parquet": (lambda name: columnar(name, [LONG], 100, use_dictionary=False), ": expands to more than"),
    "deltas.parquet": (deltas, f": column 'question': {TEXT}"),
    "lists.parquet": (lambda name: columnar(name, one_list(repeated(LONG, 1000))), ": column 'question.list"),
    "numbers.parquet": (lambda name: columnar(name, one_list(np.zeros(2**20, np.int8)), 100), f": {VALUES}"),
    "fixed.parquet": (
        lambda name: columnar(
            name, pa.DictionaryArray.from_arrays([0] * 100, pa.array([b"x" * 2**20], pa.binary(2**20))), 10
        ),
        f": column 'question': {TEXT}",
    ),
    "dictionary.arrow": (lambda name: columnar(name, repeated(LONG, 1000)), f": {TEXT}"),
    "views.arrow": (lambda name: columnar(name, views(LONG, 1000)), f": {TEXT}"),
    "rows.arrow": (lambda name: columnar(name, run("q", 2**30)), f": {ROWS}"),
    "items.arrow": (lambda name: columnar(name, one_list(run("q", 2**30))), f": {VALUES}"),
    "packed.arrow": (lambda name: columnar(name, [LONG], 400), ": expands to more than"),
    "overlap.arrow": (
        lambda name: columnar(name, pa.ListViewArray.from_arrays([0] * 1000, [1] * 1000, pa.array([LONG]))),
        f": {TEXT}",
    ),
    "cell.xlsx": (lambda name: workbook(name, row(3, A=0), shared=LONG * 2), f":3: {CELL}"),
    "text.xlsx": (lambda name: workbook(name, row(3, A=LONG * 20)), f": xl/worksheets/sheet1.xml: {CELL}"),
    "elements.xlsx": (
        lambda name: workbook(name, "<row>", "<c/>" * 10**7, "</row>"),
        ": xl/worksheets/sheet1.xml: has more than the limit of 1,000,000 XML elements",
    ),
    "right.xlsx": (
        lambda name: workbook(name, *(row(number, A="q", XFD="x") for number in range(3, 10_000))),
        f":613: {VALUES}",
    ),
    "cell.csv": (lambda name: text(name, "question\n", (LONG, 2)), f":2: {CELL}"),
    "line.csv.gz": (
        lambda name: text(name, "question\n", ("," * 2**20, 150)),
        ":2: the line is over the limit of 32 MiB",
    ),
    "wide.csv": (lambda name: text(name, header(50_000), "q\n"), f":1: {COLUMNS}"),
    "padded.csv": (lambda name: text(name, header(2000), ("q\n", 200_000)), f":5002: {VALUES}"),
    "rows.csv": (lambda name: text(name, "A title\nquestion,answer\n", ("q,a\n", MAX_ROWS + 1)), f": {ROWS}"),
    "blank.tsv.gz": (
        lambda name: text(name, "question\tanswer\n", ("\n" * 10**6, 20)),
        ": has more than the limit of 5,000,000 blank rows",
    ),
    "rows.jsonl": (lambda name: text(name, ('{"question":"q"}\n', MAX_ROWS + 1)), f": {ROWS}"),
    "deep.jsonl": (lambda name: text(name, nested(1), nested(100_000)), f":2: {DEEP}"),
    "nearly_too_deep_for_python.jsonl": (lambda name: text(name, nested(975)), f":1: {DEEP}"),
    "lists.json.gz": (lambda name: text(name, '{"question": [', ("[]," * 10**6, 50), "[]]}"), f": {VALUES}"),
    "instruction.json": (
        lambda name: text(name, json.dumps({"context": LONG, "rows": [{"question": "q"}] * 5000})),
        ": expands to more than the limit of 4 GiB",
    ),
    "text.csv.bz2": (lambda name: text(name, "question\n", (LONG + "\n", 1000)), f": {TEXT}"),
    "text.csv.xz": (lambda name: text(name, "question\n", (LONG + "\n", 90)), f": {TEXT}"),
}


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)])
def test_a_file_past_a_limit_is_refused_under_a_cap(name):
    write, message = (QUICK | SLOW)[name]
    write(name)
    assert_refused(capped("tasks", name), name + message)


@pytest.mark.parametrize("is_nested", [False, True])
def test_rows_share_one_copy_of_a_long_system_prompt(is_nested):
    count, prompt = 40_000, "Follow the rules. " * 450
    system = repeated(prompt, count)
    if is_nested:
        system = pa.ListArray.from_arrays(range(count + 1), pa.StructArray.from_arrays([system], ["content"]))
    table = pa.table({"question": [f"What is {number} + 7?" for number in range(count)], "system": system})
    pq.write_table(table, "a.parquet", compression="zstd", store_schema=False)
    found = [row["system"][0]["content"] if is_nested else row["system"] for row in rows_of("a.parquet")]
    assert (len(found), found[0], len(set(map(id, found)))) == (count, prompt, 1)


@pytest.mark.slow
def test_every_command_refuses_a_file_that_expands(model_folder):
    columnar("a.parquet", repeated(LONG, 1000))
    pipelines = {
        "tasks": tiny_settings(model_folder, tasks={"sources": ["a.parquet"]}),
        "pairs": tiny_settings(model_folder, algorithm={"name": "dpo", "pairs": "a.parquet"}),
        "benchmark": tiny_settings(model_folder, benchmarks={"sets": [{"name": "gsm8k", "path": "a.parquet"}]}),
    }
    write_pipelines(Path(), **pipelines)
    for command in [("score", "a.parquet"), *(("check", name) for name in pipelines)]:
        result = capped(*command)
        assert result.returncode == 2
        assert f"a.parquet: column 'question': {TEXT}" in " ".join((result.stdout + result.stderr).split())


@pytest.mark.parametrize(
    "cell",
    ["Z1048576", "XFD3", *(pytest.param(cell, marks=pytest.mark.slow) for cell in ("XFD1048576", "AA2000000000"))],
)
def test_a_stray_blank_cell_changes_nothing(cli, cell):
    column = cell.rstrip("0123456789")
    workbook("clean.xlsx", row(3, A="How?", B="so"))
    number = int(cell.removeprefix(column))
    rows = (
        [row(3, A="How?", B="so", XFD=" ")] if number == 3 else [row(3, A="How?", B="so"), row(number, **{column: " "})]
    )
    workbook("stray.xlsx", *rows)
    clean = cli("tasks", "clean.xlsx").stdout
    assert len(clean.splitlines()) == 2
    assert capped("tasks", "stray.xlsx").stdout == clean


def test_a_note_beside_the_table_is_a_column():
    workbook("a.xlsx", row(3, A="How?", B="so", D="check"), row(10**6, A=" "))
    assert rows_of("a.xlsx")[1] == {"question": "How?", "answer": "so", "column_4": "check"}


def test_a_long_workbook_is_within_the_limits():
    """It has formatted empty rows, and its XML is cut into several pieces."""
    rows = (row(number, A=f"What follows {number**3}?", B=0) for number in range(3, 40_000))
    workbook("a.xlsx", *rows, *(f'<row r="{number}" ht="20"/>' for number in range(40_000, 50_000)))
    assert len(rows_of("a.xlsx")) == 39_998


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "json", "csv.gz", "parquet", "arrow", "xlsx"])
def test_a_cell_may_have_4_mib_and_no_byte_more(suffix):
    def write(name, cell):
        if suffix in ("parquet", "arrow"):
            columnar(name, [cell])
        elif suffix == "xlsx":
            workbook(name, row(3, A=cell))
        elif suffix.startswith("csv"):
            text(name, f"question\n{cell}\n")
        else:
            # The object that holds the rows is no cell.
            rows = [{"question": cell}] * 2
            text(name, json.dumps({"rows": rows}) if suffix == "json" else "\n".join(map(json.dumps, rows)))

    full = "é" * (MAX_CELL // 2)
    write(f"full.{suffix}", full)
    assert rows_of(f"full.{suffix}")[-1]["question"] == full
    write(f"over.{suffix}", full + "x")
    with pytest.raises(InputError, match=rf"over\.{suffix}:\d: .*{CELL}"):
        rows_of(f"over.{suffix}")


def test_a_cell_may_be_nested_100_deep():
    text("a.jsonl", nested(MAX_DEPTH), nested(MAX_DEPTH + 1))
    with pytest.raises(InputError, match=f"a.jsonl:2: {DEEP}"):
        rows_of("a.jsonl")


def test_brackets_in_text_are_not_nested_past_the_limit(cli):
    for levels in (*range(850, 1000, 3), 100_000):
        cell = "[" * levels + "]" * levels
        text("a.csv", f"question,answer,choices\nq,{cell},\nr,a,{cell}\n")
        assert cli("tasks", "a.csv").returncode in (0, 2)


@pytest.mark.slow
def test_a_long_python_list_in_a_cell_is_read_under_a_cap():
    text("a.csv", "question,answer\nq,\"['a',", ("0,", 2_000_000), '0]"\n')
    assert capped("tasks", "a.csv").returncode == 0


def test_a_file_over_4_gib_is_refused_before_it_is_opened():
    with Path("a.csv").open("wb") as file:
        file.truncate(2**32 + 1)
    with pytest.raises(InputError, match=r"a\.csv: is larger than the limit of 4 GiB"):
        locate("a.csv", None)
    assert_refused(capped("score", "a.csv"), "a.csv: is larger than the limit of 4 GiB")


def test_a_json_object_may_not_pass_its_limit(monkeypatch):
    monkeypatch.setattr(json_rows, "MAX_CHARACTERS", 3 * 2**20)
    text("a.jsonl", '{"question": "', LONG, '"}')
    with pytest.raises(InputError, match=r"a\.jsonl:1: one JSON object is over 3 MiB"):
        rows_of("a.jsonl")


def test_the_files_of_a_data_set_share_one_limit(cli):
    Path("set").mkdir()
    for number in range(3):
        pq.write_table(pa.table({"question": ["q"] * 4, "mask": [[1] * 10**6] * 4}), f"set/train-{number}.parquet")
    assert_refused(cli("tasks", "set"), f"train-2.parquet: {VALUES}")


def test_arrow_values_of_every_layout_are_read():
    words = pa.array(["a", None, "c"])
    columns = {
        "question": words.cast(pa.string_view()),
        "dictionary": words.dictionary_encode(),
        "runs": run("r", 3),
        "lists": pa.array([["a"], None, []], pa.large_list(pa.large_string())),
        "fixed": pa.array([[1, 2], None, [3, 4]], pa.list_(pa.int8(), 2)),
        "map": pa.array([[("k", 1)], None, []], pa.map_(pa.string(), pa.int8())),
        "struct": pa.array([{"a": ["x"], "b": None}, None, {"a": None, "b": None}]),
        "json": pa.array(["{}", None, "1"], pa.json_()),
        "nulls": pa.array([None] * 3, pa.string()).dictionary_encode(),
        "dense": pa.UnionArray.from_dense(
            pa.array([0, 1, 0], pa.int8()), pa.array([0, 0, 2], pa.int32()), [words, pa.array([1])]
        ),
        "sparse": pa.UnionArray.from_sparse(pa.array([0, 1, 0], pa.int8()), [words, pa.array([1, 2, 3])]),
    }
    table = pa.table(columns)
    with pa.ipc.new_stream("a.arrow", table.schema) as writer:
        writer.write_table(table, 2)
    assert rows_of("a.arrow") == table.to_pylist()
    table = table.drop_columns(["runs", "dense", "sparse", "fixed"])
    for options in ({}, {"use_dictionary": False, "column_encoding": {"question": "DELTA_BYTE_ARRAY"}}):
        pq.write_table(table, "a.parquet", **options)
        assert rows_of("a.parquet") == table.to_pylist()


def test_the_only_accent_may_be_far_into_a_file():
    last = "Où est le café de l'hôtel? Il est très près de la fenêtre à côté du théâtre."
    for encoding in ("utf-8", "cp1252", "utf-16-le"):
        Path("a.csv").write_text("question\n" + f"{LONG}\n" * 3 + last, encoding)
        assert rows_of("a.csv")[-1] == {"question": last}


ALIASES = f"[&a {'x' * 50_000}, &b [{', '.join(['*a'] * 300)}], [{', '.join(['*b'] * 300)}]]"


@pytest.mark.slow
def test_aliases_to_long_text_are_refused_under_a_cap():
    Path("pipelines.yaml").write_text(f"pipelines:\n  p:\n    model: {{name: m}}\n    seed: {ALIASES}\n")
    assert_refused(capped("prompt", "p"), "pipelines.yaml:4: its aliases expand to more than 4 MiB")
    Path("pipelines.yaml").write_text("pipelines:\n  p:\n    model: {name: m}\n")
    result = capped("prompt", "p", "--set", f"seed={ALIASES}")
    assert_refused(result, "--set seed=[&a xxx", "its aliases expand to more than 4 MiB")
    assert len(result.stderr) < 500
