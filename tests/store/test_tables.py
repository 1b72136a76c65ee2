import math

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from verigrad.store.files import TableError, read_json, write_json
from verigrad.store.parquet import read_table, write_table
from verigrad.store.schemas import check_table
from verigrad.store.tables import NULLABLE, make_table
from verigrad.util.errors import InputError

GOOD = {
    "round": 1,
    "group": 0,
    "sample": 0,
    "task_id": "a",
    "policy_version": 0,
    "completion": "x",
    "prompt_ids": [1],
    "completion_ids": [7, 2],
    "sampler_logprobs": [-1.0, 0.0],
    "stop_reason": "end_token",
    "reward": 1.0,
    "correct": True,
    "status": "ok",
    "feedback": "",
    "extracted": None,
    "shaped_reward": 1.0,
    "advantage": 0.5,
    "in_loss": True,
}


def two_rows(name, **changes):
    return make_table(name, [GOOD, GOOD | {"sample": 1} | changes])


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("rollouts", {"sampler_logprobs": [-1.0, math.nan]}, "row 1: sampler_logprobs must be finite"),
        ("rollouts", {"sampler_logprobs": [-1.0, None]}, "row 1: sampler_logprobs must be finite"),
        ("rollouts", {"sampler_logprobs": [-1.0, 0.5]}, "at most 0"),
        ("rollouts", {"sampler_logprobs": [-1.0]}, "row 1: sampler_logprobs must have one entry for each"),
        ("rollouts", {"prompt_ids": []}, "row 1: prompt_ids"),
        ("rollouts", {"completion_ids": [7, -100]}, "row 1: completion_ids"),
        ("rollouts", {"stop_reason": "bored"}, "stop_reason"),
        ("rollouts", {"completion": None}, "completion"),
        ("rollouts", {"sample": 0}, "must be unique, but several rows have .*'round': 1, 'group': 0, 'sample': 0"),
        ("verdicts", {"reward": None}, "row 1: reward may be null only when"),
        ("verdicts", {"status": "error"}, "row 1: an answer whose status is error or timeout must not be correct"),
        ("verdicts", {"reward": math.nan}, "row 1: reward must be finite"),
        ("batch", {"advantage": math.inf}, "row 1: advantage must be finite"),
    ],
)
def test_a_bad_row_is_refused_with_its_file_and_cause(name, changes, words):
    check_table(name, two_rows(name), "here.parquet")
    with pytest.raises(TableError, match=rf"^here\.parquet: the {name} table fails its schema: .*{words}") as refused:
        check_table(name, two_rows(name, **changes), "here.parquet")
    assert "Traceback" not in str(refused.value)


def test_a_table_that_has_passed_vouches_for_no_other():
    table = two_rows("verdicts")
    check_table("verdicts", table, "here")
    names = [{"status": "feedback", "feedback": "status"}.get(name, name) for name in table.column_names]
    with pytest.raises(TableError, match="status must be"):
        check_table("verdicts", table.rename_columns(names), "here")
    # A refusal is not remembered as a pass either.
    for repeated in 2 * [pa.concat_tables([table, table]), pa.concat_tables([table, table.slice(1)])]:
        with pytest.raises(TableError, match="must be unique"):
            check_table("verdicts", repeated, "here")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda table: table.drop_columns(["task_id"]), "task_id"),
        (lambda table: table.append_column("extra", pa.array([1, 2])), "extra"),
        (lambda table: table.set_column(0, "round", pa.array(["1", "1"])), "round"),
        (lambda table: table.set_column(4, "prompt_ids", pa.array([[1.5], [1.0]])), "prompt_ids"),
    ],
)
def test_wrong_columns_are_refused(change, words):
    with pytest.raises(TableError, match=words):
        check_table("rollouts", change(two_rows("rollouts")), "here")


def test_a_refused_table_does_not_replace_the_stored_one(tmp_path):
    path = tmp_path / "table.parquet"
    write_table(path, "verdicts", two_rows("verdicts"), "key")
    with pytest.raises(TableError):
        write_table(path, "verdicts", two_rows("verdicts", status="?"), "key")
    assert read_table(path, "verdicts") == two_rows("verdicts")
    assert list(tmp_path.iterdir()) == [path]


def test_a_truncated_file_is_named(tmp_path):
    path = tmp_path / "table.parquet"
    write_table(path, "verdicts", two_rows("verdicts"), "key")
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(TableError, match=r"table\.parquet: is not a readable Parquet file"):
        read_table(path, "verdicts")


@pytest.mark.parametrize(
    ("version", "advice"), [(2, "Upgrade"), (10, "Upgrade"), (0, "no verigrad"), ("x", "no verigrad")]
)
def test_the_format_version_is_checked_before_anything_else(tmp_path, version, advice):
    table, summary = tmp_path / "table.parquet", tmp_path / "summary.json"
    metadata = {"verigrad.format_version": str(version)}
    pq.write_table(pa.table({"a later column": [1]}).replace_schema_metadata(metadata), table)
    write_json(summary, {"format_version": version})
    for read in (lambda: read_table(table, "verdicts"), lambda: read_json(summary)):
        with pytest.raises(InputError, match=f"has format version '?{version}.* {advice}") as refused:
            read()
        # That would count as damage, for which a generation is abandoned.
        assert not isinstance(refused.value, TableError)


def test_a_file_of_an_earlier_format_is_read(tmp_path, monkeypatch):
    write_json(tmp_path / "record.json", {"rounds": 1})
    monkeypatch.setattr("verigrad.store.files.FORMAT_VERSION", 2)
    assert read_json(tmp_path / "record.json") == {"rounds": 1}


@pytest.mark.parametrize("name", ["rollouts", "verdicts", "batch"])
def test_only_a_nullable_column_may_have_an_empty_cell(name):
    for column in set(two_rows(name).column_names) - NULLABLE["text"]:
        with pytest.raises(TableError, match=f"column '{column}' has an empty cell"):
            check_table(name, two_rows(name, **{column: None}), "here")


def test_a_stored_table_gains_the_nullable_columns_that_it_lacks_and_no_other(tmp_path):
    path, whole = tmp_path / "table.parquet", two_rows("verdicts")
    metadata = {"verigrad.format_version": "1"}
    pq.write_table(whole.drop_columns(["extracted"]).replace_schema_metadata(metadata), path)
    assert read_table(path, "verdicts") == whole
    pq.write_table(whole.drop_columns(["feedback"]).replace_schema_metadata(metadata), path)
    with pytest.raises(TableError, match="column 'feedback' is missing"):
        read_table(path, "verdicts")


def test_an_update_keeps_any_figure_and_refuses_one_that_is_no_finite_number():
    update = make_table("update", [{"updates": 1, "mine": 2}])
    assert check_table("update", update, "here")["mine"].to_pylist() == [2.0]
    with pytest.raises(TableError, match="mine must be finite"):
        check_table("update", make_table("update", [{"updates": 1, "mine": math.nan}]), "here")
    with pytest.raises(TableError, match="column 'note' should hold double"):
        check_table("update", update.append_column("note", pa.array(["text"])), "here")
