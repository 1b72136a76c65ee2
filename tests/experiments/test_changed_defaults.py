"""After a release changes a default, a stored run keeps the old value and a new run gets the new one."""

import json
import logging
import shutil
from pathlib import Path

import pytest
from later_defaults import changed_defaults
from tiny import ROOT, files_of, has_an_e, tiny_settings

import verigrad
from verigrad.algorithms.grpo import Grpo
from verigrad.config.overrides import merge
from verigrad.config.text_settings import Lora, Training, VerifierEntry
from verigrad.experiments.arms import Arms
from verigrad.experiments.launch import Launch
from verigrad.experiments.plans import read_plan, resolve_plan, resume_plan
from verigrad.experiments.workspace import Workspace
from verigrad.store.files import write_json
from verigrad.store.run_folder import RunFolder
from verigrad.text.settings import Phase
from verigrad.util.errors import InputError

LATER = {(Training, "adam_beta1"): 0.5, (Grpo, "beta"): 0.5, (VerifierEntry, "weight"): 2.0, (Phase, "rounds"): 2}
FIRST_RELEASE = json.loads((ROOT / "tests/data/plans-0.1.0.json").read_text())


@pytest.fixture(autouse=True)
def write(model_folder, tmp_path, monkeypatch, use_verifier):
    """Write the pipeline `tiny`, with these changes and without these keys."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("verigrad.api.show_log", lambda: None)
    use_verifier(has_an_e)

    def write(*without, comparison=None, **changes):
        settings = merge(tiny_settings(model_folder, rounds=1, reward={"verifiers": ["auto"]}), changes)
        for key in without:
            del settings[key]
        content = {"experiment": "tiny", "pipelines": {"tiny": settings}}
        Path("pipelines.yaml").write_text(json.dumps(content | {"comparisons": comparison and {"two": comparison}}))

    write()
    return write


def train(out, *overrides, name="tiny", **options):
    return verigrad.run(name, overrides, out=out, prefect=False, **options)


def launch(*overrides, out="run", **options):
    return Launch(Workspace(Path()), "tiny", overrides, out and Path(out), **options)


def values_of(config):
    return config.training.adam_beta1, config.algorithm.beta, config.reward.verifiers[0].weight


def test_an_old_run_is_extended_on_the_same_bytes_and_a_new_one_gets_the_new_defaults(caplog):
    train("run")
    unbroken = train("unbroken", "rounds=3")
    with changed_defaults(LATER), caplog.at_level(logging.INFO, "verigrad"):
        train("run", "rounds=2")
        (line,) = [message for message in caplog.messages if "A default has changed" in message]
        assert "training.adam_beta1 was 0.9, is 0.5" in line
        assert "algorithm.beta was 0.01, is 0.5" in line
        assert "reward.verifiers.0.weight was 1.0, is 2.0" in line
        assert files_of(train("run", "rounds=3").adapter) == files_of(unbroken.adapter)
        assert values_of(launch(out="new").plan.config) == (0.5, 0.5, 2.0)

        assert launch("rounds=3", "algorithm.beta=0.01").plan.keys == read_plan(RunFolder(Path("run"))).keys
        with pytest.raises(InputError, match=r"other settings \(algorithm\.beta was 0\.01, is 0\.5\)"):
            launch("rounds=3", "algorithm.beta=0.5")

        Path("run/config.json").write_text("{")
        assert values_of(launch("rounds=3").plan.config) == (0.9, 0.01, 1.0)
        shutil.rmtree("run/rounds")
        for name in ("adapter", "best", ".work/mirror"):
            shutil.rmtree(f"run/{name}")
        Path("run/training.json").unlink()
        assert values_of(launch().plan.config) == (0.5, 0.5, 2.0)


def test_a_phase_keeps_its_defaults(write):
    write("rounds", phases={"a": {"rounds": 1}, "b": {"algorithm": {"name": "dapo"}}})
    with changed_defaults({(Phase, "rounds"): 1}):
        old = train("run")
    with changed_defaults(LATER):
        kept, new = (launch(out=out).plan for out in ("run", "new"))
    assert (kept.config.total_rounds, new.config.total_rounds) == (old.summary["rounds"], 3)
    assert [plan.config.phases["a"].algorithm.beta for plan in (kept, new)] == [0.01, 0.5]
    assert kept.key("train") == read_plan(RunFolder(old.folder)).key("train") != new.key("train")


def test_whatever_is_deleted_from_the_pipeline_is_noticed(write):
    stated = {
        "lora": ({"rank": 2}, r"lora\.rank was 2, is 8"),
        "algorithm": ({"robustness": True}, r"algorithm\.robustness\.epsilon\.start was 0\.075, is None"),
        "reward": ({"verifiers": [{"name": "auto", "weight": 2}]}, r"reward\.verifiers\.0\.weight was 2\.0, is 1\.0"),
        "phases": ({"a": {}}, r"phase_order was \['a'\], is \[\]"),
    }
    whole = {key: value for key, (value, _) in stated.items()}
    write(**whole, evaluation={"k": 1, "perturbations": []})
    train("run")
    for deleted, (_, difference) in stated.items():
        write(**{key: value for key, value in whole.items() if key != deleted})
        with pytest.raises(InputError, match=difference):
            launch()
    write(**whole, schedule={"interval": 3600})
    config = launch().plan.config
    assert (config.evaluation.perturbations, config.schedule.is_set) == (None, True)


def test_dvc_sets_an_old_run_aside_and_takes_it_up_again(write, cli, caplog):
    def repro():
        """DVC deletes this output before it runs the stage."""
        folder.training.unlink(missing_ok=True)
        for step in ("plan", "tasks", "train"):
            result = cli("step", step)
            assert result.returncode == 0, result.stderr
        return values_of(read_plan(folder).config), files_of(folder.rounds)

    folder = RunFolder(Path("data/experiments/tiny"))
    old = repro()
    # As in a clone.
    shutil.rmtree(folder.work)
    with changed_defaults(LATER):
        write(seed=1)
        assert repro()[0] == (0.5, 0.5, 2.0)
        write()
        assert repro() == old


def test_a_deployments_run_keeps_its_folder():
    old = launch("seed=1", out=None, deployed=True).folder.path
    train(old, "seed=1")
    with changed_defaults(LATER):
        assert launch("seed=1", out=None, deployed=True).folder.path == old
        for other in (["seed=2"], ["seed=1", "algorithm.beta=0.5"], ["seed=1", "evaluation.k=1"]):
            assert launch(*other, out=None, deployed=True).folder.path != old


def test_a_comparison_keeps_its_runs_and_never_mixes_two_defaults(write, model_folder):
    def write_comparison(**shared):
        arms = {"a": None, "b": {"lora": {"rank": 2}}}
        training = {"learning_rate": 0.01} | shared
        own = {"extends": "tiny", "seeds": [0, 1], "samples": 16, "shared": {"training": training}, "arms": arms}
        write("training", comparison=own)

    write_comparison()
    with changed_defaults({(Training, "prompts_per_round"): 2}):
        first = Arms(Workspace(Path()), "two").runs[0]
        train(first.folder.path, "seed=0", name="two/a")
    with changed_defaults({(Training, "prompts_per_round"): 4}):
        resumed = resume_plan(resolve_plan(Workspace(Path()).pipelines, "two/a", ["seed=0"]), first.folder)
        assert resumed.config.rounds == first.plan.config.rounds == 2
        with pytest.raises(InputError, match=r"default of training\.prompts_per_round was 2, and two/b, seed 0 would"):
            Arms(Workspace(Path()), "two")
        write_comparison(prompts_per_round=2)
        assert Arms(Workspace(Path()), "two").runs[0].is_finished


def test_a_line_keeps_its_defaults_from_generation_to_generation(write):
    write(promotion={"size": 4})
    train(None, continual=True)
    with changed_defaults({(Lora, "rank"): 2}):
        for _ in range(2):
            assert read_plan(RunFolder(train(None, continual=True).folder)).config.lora.rank == 8


@pytest.fixture
def planned_by_the_first_release():
    """A folder with the plan that release 0.1.0 wrote for a pipeline."""

    def planned(name):
        for path, content in FIRST_RELEASE[name]["files"].items():
            Path("run", path).parent.mkdir(parents=True, exist_ok=True)
            Path("run", path).write_text(json.dumps(content))
        return RunFolder(Path("run"))

    return planned


@pytest.mark.parametrize("name", FIRST_RELEASE)
def test_the_first_releases_keys_are_worked_out_from_its_plans(name, planned_by_the_first_release):
    plan = read_plan(planned_by_the_first_release(name))
    assert [plan.key("train"), plan.split_key("validation"), plan.split_key("holdout")] == FIRST_RELEASE[name]["keys"]


def test_a_run_that_stored_a_key_and_a_password_goes_on_with_any_key_and_that_password(planned_by_the_first_release):
    def resumed(**options):
        settings = json.loads(json.dumps(stored["pipeline"]))
        settings["reward"]["verifiers"][1]["options"] |= options
        Path("pipelines.yaml").write_text(json.dumps({"pipelines": {"old": settings}}))
        return resume_plan(resolve_plan(Workspace(Path()).pipelines, "old"), folder)

    stored, folder = FIRST_RELEASE["files and keys"], planned_by_the_first_release("files and keys")
    shutil.copytree(ROOT / "tests/data/stored/0.1.0/model", "model")
    Path("own.py").write_text("def judge(completion, **options): return 1\n")
    Path("t.jsonl").write_text('{"question": "A?", "answer": "b"}\n')
    outcome = {"key": stored["keys"][0], "rounds": 1, "planned_rounds": 1, "stop_reason": "rounds", "best_round": 1}
    write_json(folder.training, outcome)
    assert resumed(password="pear").key("train") != stored["keys"][0]
    resumed(api_key="rotated-key").write(folder)
    assert resumed().key("train") == stored["keys"][0]
    assert not [path for path in folder.path.rglob("*.json") if "not-a-real-key" in path.read_text()]
