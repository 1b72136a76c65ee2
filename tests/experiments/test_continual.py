"""Generations, promotion and rollback, on a tiny model that really learns and unlearns."""

import shutil
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
from runs import in_round, interrupt, read
from tiny import LEARNING, Killed, adapter_bytes, assert_refused, files_of, has_an_e, tiny_settings, write_pipelines

import verigrad
from verigrad.experiments.continual.line import History
from verigrad.model.pinning import pin_adapter
from verigrad.problems import FAMILIES, VERIFIERS
from verigrad.problems.task_source import split_of
from verigrad.store.files import write_json
from verigrad.util.errors import DivergedError, InputError, RewardDownError

pytestmark = pytest.mark.usefixtures("without_plots")

LINE = "data/continual/tiny"


def generation(root, **overrides):
    return verigrad.run("tiny", overrides, workspace=root, prefect=False, continual=True).folder


def outcomes(root):
    return [(event.generation, event.outcome, event.incumbent_after) for event in History(root / LINE).events()]


def rewarding_the_wrong(task, completion):
    verdict = has_an_e(task, completion)
    return replace(verdict, reward=-verdict.reward)


@pytest.fixture(scope="module")
def two_generations(tmp_path_factory, model_folder):
    """The first learns, and the second is trained on reversed rewards."""
    root = tmp_path_factory.mktemp("continual")
    write_pipelines(root, tiny=tiny_settings(model_folder, **LEARNING))
    with pytest.MonkeyPatch.context() as patch:
        for name in FAMILIES:
            patch.setitem(VERIFIERS, name, has_an_e)
        generation(root)
        for name in FAMILIES:
            patch.setitem(VERIFIERS, name, rewarding_the_wrong)
        generation(root)
    return root


@pytest.fixture
def root(two_generations, tmp_path, use_verifier, monkeypatch):
    use_verifier(has_an_e)
    monkeypatch.chdir(copy := shutil.copytree(two_generations, tmp_path / "workspace", symlinks=True))
    return copy


def test_a_better_candidate_is_promoted_and_a_worse_one_refused(root):
    assert outcomes(root) == [(1, "promoted", 1), (2, "refused", 1)]
    better, worse = (read(root / LINE / name / "promotion.json") for name in ("0001", "0002"))
    assert better["gain"]["interval"][0] > 0 > worse["gain"]["interval"][1]
    assert (root / LINE / "promoted").resolve() == root / LINE / "0001" / "adapter"
    assert "worse than generation 1" in (root / LINE / "0002/report.html").read_text()


def test_a_gain_within_chance_is_not_promoted(root):
    shutil.rmtree(root / LINE)
    test = read(generation(root, **{"promotion.size": 5}) / "promotion.json")
    assert test["gain"]["difference"] > 0
    assert outcomes(root) == [(1, "undecided", 0)]
    assert not (root / LINE / "promoted").is_symlink()


def test_a_generation_starts_from_the_incumbent_which_is_also_its_reference(root):
    first, second = root / LINE / "0001", root / LINE / "0002"
    trained = pd.read_parquet(first / "holdout/trained.parquet").query("policy == 'final'")
    assert pd.read_parquet(second / "holdout/baseline.parquet").completion.tolist() == trained.completion.tolist()
    third = generation(root, rounds=1, **{"training.minibatches": 1})
    (metrics,) = pd.read_parquet(third / "rounds/metrics").itertuples()
    assert (metrics.updates, metrics.kl) == (1, pytest.approx(0, abs=1e-9))


def test_each_generation_draws_new_tasks_and_is_tested_on_unused_ones(root):
    folders = [root / LINE / name for name in ("0001", "0002")]
    trained_on = [set(pd.read_parquet(folder / "rounds/tasks").id) for folder in folders]
    assert not trained_on[0] & trained_on[1]
    tests = [pd.read_parquet(folder / "splits/promotion.parquet").id for folder in folders]
    others = [pd.read_parquet(folders[0] / f"splits/{name}.parquet").id for name in ("validation", "holdout")]
    assert pd.concat([*tests, *others]).is_unique
    assert {split_of(task) for task in pd.concat(tests)} == {"validation"}


def test_an_undecided_candidate_is_trained_on_and_tested_against_the_incumbent(root):
    shutil.rmtree(root / LINE)
    first = generation(root, rounds=2, **{"promotion.size": 5})
    second = generation(root, rounds=2)
    assert outcomes(root) == [(1, "undecided", 0), (2, "promoted", 2)]
    assert read(second / "adapter/lineage.json")["parent"]["adapter"] == f"{LINE}/0001/adapter"
    # The starting policy, by another way than the run that loaded it.
    untrained = pd.read_parquet(first / "holdout/baseline.parquet").query("greedy").correct.sum()
    assert read(second / "promotion.json")["holdout"]["incumbent"] == untrained
    assert pd.read_parquet(second / "holdout/baseline.parquet").query("greedy").correct.sum() != untrained


@pytest.mark.parametrize("change", ["deleted", "another shape"])
def test_an_undecided_candidate_that_cannot_be_used_is_passed_over(root, change):
    shutil.rmtree(root / LINE)
    first = generation(root, rounds=1, **{"promotion.size": 5})
    if change == "deleted":
        shutil.rmtree(first)
    second = generation(root, rounds=1, **{"lora.rank": 8 if change == "deleted" else 4})
    assert read(second / "adapter/lineage.json")["parent"] is None


def test_a_line_of_whole_models_is_tested_against_the_model_itself(root):
    shutil.rmtree(root / LINE)
    whole = {"lora.enabled": False, "rounds": 1, "promotion.size": 5, "evaluation.size": 40}
    first, second = generation(root, **whole), generation(root, **whole)
    untrained = pd.read_parquet(first / "holdout/baseline.parquet").query("greedy").correct.sum()
    assert read(second / "promotion.json")["holdout"]["starting"] == untrained


@pytest.mark.parametrize("when", ["before", "after"])
def test_the_link_follows_the_history_after_a_kill_while_it_is_written(root, cli, monkeypatch, when):
    history = History(root / LINE)
    history.roll_back(None)

    def killed(*given):
        if when == "after":
            write_json(*given)
        raise Killed

    with monkeypatch.context() as patch:
        patch.setattr("verigrad.experiments.continual.line.write_json", killed)
        with pytest.raises(Killed):
            history.roll_back(1)
    if when == "before":
        cli("history", "tiny")
    assert history.incumbent() == history.promoted.exists() == (when == "after")


def test_a_history_of_release_0_1_0_is_shown_and_goes_on(root, cli):
    former = ("time", "generation", "outcome", "incumbent_after", "message", "parent", "adapter", "weights")
    events = [{key: event[key] for key in former} for event in read(root / LINE / "history.json")["events"]]
    events[0] |= {"adapter": "0001/best", "weights": pin_adapter(root / LINE / "0001/best"), "holdout_accuracy": 0.5}
    write_json(root / LINE / "history.json", {"events": events})
    assert "50.0%" in cli("history", "tiny").stdout
    assert read(generation(root, rounds=1) / "adapter/lineage.json")["parent"]["adapter"] == f"{LINE}/0001/best"


def test_an_adapter_records_its_parent_data_configuration_and_code(root):
    first, second = (read(root / LINE / name / "adapter/lineage.json") for name in ("0001", "0002"))
    assert first["parent"] is None
    assert second["parent"] == {"adapter": f"{LINE}/0001/adapter", "weights": History(root / LINE).events()[0].weights}
    assert first["data"]["tasks_drawn"] == 32
    assert first["data"]["tasks"] != second["data"]["tasks"]
    assert second["config"]["training"]["learning_rate"] == 0.03
    assert second["code"]["packages"]["verigrad"] == verigrad.__version__


def test_an_interrupted_generation_is_finished_by_the_next_run(root, tmp_path, monkeypatch):
    unbroken = generation(shutil.copytree(root, tmp_path / "unbroken", symlinks=True), rounds=2)
    with monkeypatch.context() as patch:
        patch.setattr("verigrad.loop.job.with_progress", in_round(1, interrupt))
        with pytest.raises(KeyboardInterrupt):
            generation(root, rounds=2)
    assert files_of(generation(root, rounds=2)) == files_of(unbroken)
    assert len(outcomes(root)) == 3


def test_an_unfinished_generation_with_old_settings_is_kept_and_does_not_block_the_next(root, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("verigrad.loop.job.with_progress", in_round(1, interrupt))
        with pytest.raises(KeyboardInterrupt):
            generation(root)
    before = files_of(root / LINE / "0003")
    assert generation(root, rounds=1, seed=1).name == "0004"
    assert outcomes(root)[2] == (3, "abandoned", 1)
    assert files_of(root / LINE / "0003") == before


def test_a_generation_that_diverges_is_not_tried_again(root):
    with pytest.raises(DivergedError):
        generation(root, **{"training.learning_rate": 1e30})
    assert outcomes(root)[2:] == [(3, "abandoned", 1)]


@pytest.mark.parametrize(("table", "failures"), [("verdicts", 3), ("metrics", 0)])
def test_a_generation_that_keeps_failing_does_not_block_the_line(root, monkeypatch, table, failures):
    with monkeypatch.context() as patch:
        patch.setattr("verigrad.loop.job.with_progress", in_round(1, interrupt))
        with pytest.raises(KeyboardInterrupt):
            generation(root, rounds=1)
    (root / LINE / f"0003/rounds/{table}/0000001.parquet").write_text("cut")
    for _ in range(failures):
        assert len(outcomes(root)) == 2
        with pytest.raises(InputError, match="not a readable Parquet"):
            generation(root, rounds=1)
    assert generation(root, rounds=1).name == "0004"
    assert outcomes(root)[2] == (3, "abandoned", 1)


def test_a_generation_waits_for_a_reward_that_is_down_however_long(root, monkeypatch):
    def down(*given):
        raise RewardDownError("The judge is down.")

    with monkeypatch.context() as patch:
        patch.setattr("verigrad.envs.rewards.judge.Judge.many", down)
        for _ in range(4):
            with pytest.raises(RewardDownError):
                generation(root, rounds=1)
    assert len(outcomes(root)) == 2
    assert generation(root, rounds=1).name == "0003"


def test_a_promotion_can_be_rolled_back_and_restored(root, cli):
    assert "now the starting policy" in cli("rollback", "tiny").stdout
    assert not (root / LINE / "promoted").is_symlink()
    assert_refused(cli("rollback", "tiny"), "nothing to roll back")
    assert_refused(cli("rollback", "tiny", "--to", 2), "never promoted", "0, 1")
    assert read(generation(root, rounds=1, **{"promotion.size": 2}) / "adapter/lineage.json")["parent"] is None

    assert cli("rollback", "tiny", "--to", 1).returncode == 0
    assert (root / LINE / "promoted").resolve() == root / LINE / "0001" / "adapter"
    shown = cli("history", "tiny").stdout
    assert shown.count("rolled back") == 2
    assert "The incumbent is generation 1" in shown


def test_a_rollback_during_training_is_not_undone_by_its_result(root, monkeypatch):
    monkeypatch.setattr("verigrad.loop.job.with_progress", in_round(1, lambda: History(root / LINE).roll_back(None)))
    generation(root, rounds=1)
    assert outcomes(root)[2:] == [(1, "rolled back", 0), (3, "abandoned", 0)]


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_text("")])
def test_a_lost_history_does_not_undo_a_rollback(root, cli, damage):
    History(root / LINE).roll_back(None)
    damage(root / LINE / "history.json")
    assert_refused(cli("run", "tiny", "--continual", "--no-prefect"), "history.json", "from git")
    assert not (root / LINE / "promoted").exists()


def test_generations_never_overlap(root):
    with History(root / LINE).training(), pytest.raises(InputError, match="another generation is being trained"):
        generation(root)


def test_an_incumbent_whose_files_changed_is_not_trained_from(root):
    shutil.copytree(root / LINE / "0002/adapter", root / LINE / "0001/adapter", dirs_exist_ok=True)
    with pytest.raises(InputError, match="has changed since generation 1 was tested"):
        generation(root)


def test_history_names_what_is_wrong(root, cli):
    assert_refused(cli("history", "tinny"), "Did you mean 'tiny'?")
    assert_refused(cli("run", "tiny", "--continual", "--out", "here"), "chooses its own folder")
    (root / LINE / "history.json").write_text('{"format_version": 1, "events": [{}]}')
    assert_refused(cli("history", "tiny"), "history.json: is not a history")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"lora": {"rank": 4}}, "r is 8, but"),
        ({"lora": {"alpha": 4}}, "lora_alpha is 16, but"),
        ({"lora": {"targets": ["q_proj"]}}, "adapts other layers"),
    ],
)
def test_a_starting_adapter_of_another_shape_is_refused(root, run, changes, words):
    with pytest.raises(InputError, match=words):
        run(lora={"start": str(root / LINE / "promoted"), **changes["lora"]})


def test_a_generation_is_an_ordinary_run_that_can_be_made_by_hand(root, run):
    third = generation(root, rounds=2)
    config = read(third / "config.json")["config"]
    by_hand = run(**{**LEARNING, "rounds": 2}, lora=config["lora"], tasks=config["tasks"])
    assert adapter_bytes(by_hand) == (third / "adapter/adapter_model.safetensors").read_bytes()
