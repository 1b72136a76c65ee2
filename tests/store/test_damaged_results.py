"""A stored file that was damaged is rebuilt, or refused by name with the cure."""

import json
import shutil
from contextlib import closing

import pyarrow.parquet as pq
import pytest
from tiny import BY_LENGTH, assert_refused, counting_rollouts, files_of, make_job

from verigrad.store.files import files_in, read_json, write_json
from verigrad.store.integrity import is_whole
from verigrad.store.parquet import read_table
from verigrad.store.run_folder import RunFolder
from verigrad.util.errors import InputError

SETTINGS = {"rounds": 2, "ema": {"enabled": True}, "evaluation": {"size": 2, "validation_size": 2, "k": 1}, **BY_LENGTH}
WEIGHTS = "adapter/adapter_model.safetensors"


def run_in(model_folder, path, stages=None, **changes):
    with closing(make_job(model_folder, path, stages, **SETTINGS | changes)) as job, job.folder.locked():
        job.run()


@pytest.fixture(scope="module")
def whole(tmp_path_factory, model_folder):
    path = tmp_path_factory.mktemp("whole")
    run_in(model_folder, path)
    return path


@pytest.fixture
def copy(whole, tmp_path):
    return shutil.copytree(whole, tmp_path / "run")


def delete(path):
    path.unlink()


def zero_the_end(path):
    path.write_bytes(path.read_bytes()[:-64] + bytes(64))


def drop_the_keys(path):
    path.write_text('{"format_version": 1}')


def change_a_value(path):
    content = json.loads(path.read_text())
    path.write_text(json.dumps(content | {[key for key in content if key != "checksum"][-1]: 7}))


def assert_rebuilt_or_refused(model_folder, whole, copy, name, damage):
    damage(copy / name)
    try:
        run_in(model_folder, copy, counting_rollouts([], kill_after=0))
    except InputError as error:
        refusal = str(error)
    else:
        assert files_of(copy) == files_of(whole), name
        assert is_whole(RunFolder(copy)), name
        return
    assert "rounds/" in name, refusal
    assert refusal.startswith(f"{copy / name}: "), refusal
    assert "dvc checkout" in refusal
    assert files_of(copy / "adapter") == files_of(whole / "adapter")


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        (WEIGHTS, zero_the_end),
        ("adapter/lineage.json", delete),
        ("training.json", drop_the_keys),
        ("training.json", change_a_value),
        ("rounds/batch/0000001.parquet", zero_the_end),
    ],
)
def test_a_damaged_file_is_rebuilt_or_refused(model_folder, whole, copy, name, damage):
    assert_rebuilt_or_refused(model_folder, whole, copy, name, damage)


@pytest.mark.slow
@pytest.mark.parametrize("damage", [delete, zero_the_end, drop_the_keys, change_a_value])
def test_so_is_every_other(model_folder, whole, tmp_path, damage):
    names = [name for name in files_in(whole) if not name.startswith(".work")]
    names = [name for name in names if name.endswith(".json") or damage in (delete, zero_the_end)]
    assert len(names) > 10
    for number, name in enumerate(names):
        assert_rebuilt_or_refused(model_folder, whole, shutil.copytree(whole, tmp_path / str(number)), name, damage)


def test_a_changed_byte_in_a_tables_values_is_noticed(copy):
    path = copy / "rounds/rollouts/0000001.parquet"
    row_group = pq.ParquetFile(path).metadata.row_group(0)
    columns = map(row_group.column, range(row_group.num_columns))
    (column,) = (each for each in columns if each.path_in_schema.startswith("sampler_logprobs"))
    content = bytearray(path.read_bytes())
    # The lowest byte of the last distinct value, which leaves it a valid log-probability.
    content[column.data_page_offset - (8 if column.physical_type == "DOUBLE" else 4)] ^= 1
    path.write_bytes(content)
    assert not pq.read_table(path).equals(read_table(copy / ".work/mirror/rounds/rollouts" / path.name, "rollouts"))
    with pytest.raises(InputError, match=f"{path}: .*checksum"):
        read_table(path, "rollouts")


@pytest.mark.parametrize(
    ("name", "damage", "commands"),
    [
        (WEIGHTS, zero_the_end, ["evaluate", "export"]),
        ("adapter/adapter_config.json", change_a_value, ["evaluate", "export"]),
        ("adapter/lineage.json", delete, ["evaluate", "export"]),
        ("adapter/lineage.json", drop_the_keys, ["evaluate", "export"]),
        ("config.json", delete, ["evaluate", "export", "inspect"]),
        ("config.json", change_a_value, ["evaluate", "export", "inspect"]),
        ("summary.json", change_a_value, ["export"]),
        ("splits/holdout.parquet", zero_the_end, ["evaluate"]),
        ("rounds/verdicts/0000001.parquet", zero_the_end, ["inspect"]),
    ],
)
def test_a_command_that_reads_a_damaged_file_refuses_it(cli, copy, tmp_path, name, damage, commands):
    damage(copy / name)
    for command in commands:
        out = [tmp_path / "model"] if command == "export" else []
        assert_refused(cli(command, copy, *out), f"{copy / name}: ", "dvc checkout")
    assert not (tmp_path / "model").exists()


def test_a_damaged_adapter_is_not_started_from(model_folder, copy, tmp_path):
    alone = shutil.copytree(copy / "best", tmp_path / "alone")
    for damaged in (copy / WEIGHTS, alone / "adapter_model.safetensors"):
        zero_the_end(damaged)
        with pytest.raises(InputError, match=f"{damaged}: is damaged"):
            make_job(model_folder, tmp_path / "next", lora={"start": str(damaged.parent)})
    for folder in (copy / "best", alone):
        (folder / "lineage.json").unlink()
    with pytest.raises(InputError, match=r"best/lineage\.json: is missing"):
        make_job(model_folder, tmp_path / "next", lora={"start": str(copy / "best")})
    assert make_job(model_folder, tmp_path / "next", lora={"start": str(alone)}).plan.parent


def test_a_file_of_a_later_release_is_not_taken_for_damage(model_folder, copy):
    (copy / "summary.json").write_text('{"format_version": 2}')
    with pytest.raises(InputError, match="Upgrade verigrad"):
        run_in(model_folder, copy)
    assert (copy / "summary.json").read_text() == '{"format_version": 2}'


def test_a_checksum_holds_for_keys_that_json_turns_into_text(tmp_path):
    write_json(tmp_path / "promotion.json", {"levels": {10: 0.1, 9: (1, 2)}})
    assert read_json(tmp_path / "promotion.json") == {"levels": {"10": 0.1, "9": [1, 2]}}
