"""verigrad deletes or replaces only the files that it wrote, and never finished rounds."""

import shutil
from dataclasses import replace

import pytest
from reporting import write_metrics_and_plots
from runs import as_dvc_does
from tiny import counting_rollouts, files_of

from verigrad.store.files import files_in, replacing_folder
from verigrad.store.run_folder import RunFolder
from verigrad.text.stages import TEXT_STAGES
from verigrad.util.errors import InputError

SMALL = {"rounds": 1, "evaluation": {"size": 2, "validation_size": 2, "k": 1}}


def put(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("Mine.")
    return path


@pytest.mark.parametrize(
    "names",
    [
        [".env"],
        [".git/HEAD"],
        [".work/lock", "adapter/adapter_model.safetensors"],
        [".work/lock", "config.json"],
        [".work/lock", "summary.json", "report.html"],
        [".work/checkpoints/0000009.pt"],
        [".work/mirror/notes.txt"],
        ["plan/train.json", "training.json"],
        ["snapshot/photo.png"],
        ["inner/.work/lock"],
    ],
    ids=" and ".join,
)
def test_a_folder_with_other_files_is_refused_and_left_as_it_was(run, tmp_path, names):
    for name in names:
        put(tmp_path / "run" / name)
    with pytest.raises(InputError, match="is not a run folder, and holds"):
        run(**SMALL)
    assert files_in(tmp_path / "run") == sorted(names)
    assert {(tmp_path / "run" / name).read_text() for name in names} == {"Mine."}


def test_empty_folders_and_a_generations_files_do_not_block_a_run(run, tmp_path):
    for name in ("plan", "rounds", "adapter", "timings/rounds"):
        (tmp_path / "run" / name).mkdir(parents=True)
    kept = [put(tmp_path / "run" / name) for name in (".work/notes.txt", "snapshot/0/tasks.csv", ".DS_Store")]
    folder = run(**SMALL).folder
    kept += [put(folder.path / name) for name in ("promotion.parquet", "splits/promotion.parquet")]
    assert folder.foreign_files() == []
    folder.remove_working_state()
    assert not folder.checkpoints.exists()
    assert not folder.mirror.exists()
    assert all(path.exists() for path in kept)
    assert folder.finished_rounds() == 1


def test_a_users_file_in_a_run_is_named_and_so_is_a_run_in_a_run(run, tmp_path):
    folder = run("outer/run", **SMALL).folder
    before = files_of(folder.path)
    for name in ("notes.txt", ".env", "adapter/README.md", "best/a/b.bin", "ema/x", "rounds/batch/0000009.csv"):
        mine = put(folder.path / name)
        with pytest.raises(InputError, match=f"{mine}: is not a file of this run"):
            run("outer/run", **SMALL | {"rounds": 2})
        mine.unlink()
    for inner in ("outer/run/adapter/inner", "outer/run/inner"):
        with pytest.raises(InputError, match=f"is inside the run folder {folder.path}"):
            run(inner, **SMALL)
    with pytest.raises(InputError, match="is not a run folder, and holds 'run/"):
        run("outer", **SMALL)
    assert files_of(folder.path) == before


def test_a_file_that_arrives_during_training_is_kept(run, tmp_path):
    run(**SMALL)
    mine = []

    def roll_out(runtime, tasks):
        mine.extend(put(tmp_path / "run" / name / "notes.txt") for name in ("adapter", "best", "ema"))
        return TEXT_STAGES.roll_out(runtime, tasks)

    folder = run(stages=replace(TEXT_STAGES, roll_out=roll_out), **SMALL | {"rounds": 2}).folder
    assert len(set(mine)) == 3
    assert [path.read_text() for path in mine] == ["Mine."] * len(mine)
    assert folder.foreign_files() == ["adapter/notes.txt", "best/notes.txt", "ema/notes.txt"]


def test_a_file_that_arrives_during_an_export_is_kept(tmp_path):
    with replacing_folder(tmp_path / "out") as staged:
        put(staged / "templates" / "model")
        put(tmp_path / "out" / "notes.txt")
    assert files_in(tmp_path) == ["out/notes.txt", "out/templates/model"]


def test_no_number_of_changes_costs_a_finished_round(run, model_folder, tmp_path):
    rounds = [files_of(as_dvc_does(model_folder, tmp_path, seed=seed, **SMALL).folder.rounds) for seed in range(6)]
    rolled_out = []
    assert (
        files_of(as_dvc_does(model_folder, tmp_path, counting_rollouts(rolled_out), **SMALL).folder.rounds) == rounds[0]
    )
    assert rolled_out == []
    aside = [RunFolder(path) for path in RunFolder(tmp_path).set_aside.iterdir()]
    assert all(own in [files_of(each.rounds) for each in aside] for own in rounds[1:])
    assert sum(each.checkpoints.exists() for each in aside) == 3


def test_what_is_left_of_a_run_is_not_replaced_or_cleared(run):
    folder = run(**SMALL | {"rounds": 3}).folder
    for part in (folder.work, folder.table_folder("metrics")):
        shutil.rmtree(part)
    before = [files_of(part) for part in (folder.rounds, folder.adapters["final"])]
    with pytest.raises(InputError, match=r"metrics/0000001\.parquet: is missing"):
        run(**SMALL | {"rounds": 3})
    with pytest.raises(InputError, match="holds 3 finished rounds, and rounds is now 1"):
        run(**SMALL)
    folder.training.unlink()
    with pytest.raises(InputError, match="holds an adapter, but not the rounds"):
        run(seed=1, **SMALL)
    assert [files_of(part) for part in (folder.rounds, folder.adapters["final"])] == before


def test_a_report_replaces_only_an_earlier_report(run, tmp_path):
    folder, mine = run(**SMALL).folder, put(tmp_path / "reports" / "training.csv")
    with pytest.raises(InputError, match=f"{mine}: would be replaced"):
        write_metrics_and_plots(folder, mine.parent)
    assert mine.read_text() == "Mine."
    mine.unlink()
    for _ in range(2):
        write_metrics_and_plots(folder, mine.parent)
    assert mine.read_text().startswith("round,")
