"""Control pipelines as users meet them: settings, commands, reports and comparisons."""

import json
import re
import shutil

import gymnasium
import pandas
import pytest
from environments import FILE, control_settings
from tiny import ROOT, assert_refused

from verigrad import Run, run
from verigrad.config.pipelines_file import PipelinesFile
from verigrad.control.settings import ControlPipeline
from verigrad.experiments.plans import settings_class
from verigrad.util.processes import ChildProcess

LEARNING = {"sampler": {"n_steps": 64}, "algorithm": {"gamma": 0.5}, "evaluation": {"size": 6, "radii": [0.5]}}
COMPARISON = {"extends": "tiny", "seeds": [0, 1], "samples": 768}
ARMS = {"still": {"algorithm": {"name": "ppo"}, "training": {"learning_rate": 1e-9}}, "sa-ppo": None}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("control")
    pipelines = {
        "tiny": control_settings(**LEARNING),
        "balance": control_settings(environment={"name": "CartPole-v1", "max_episode_steps": 30}, rounds=1),
        "text": {"model": {"name": "some/model"}},
    }
    comparisons = {
        "both": COMPARISON | {"arms": ARMS},
        "unfair": COMPARISON | {"arms": {"a": None, "b": {"evaluation": {"epsilon": 0.01}}}},
    }
    (root / "pipelines.yaml").write_text(json.dumps({"pipelines": pipelines, "comparisons": comparisons}, indent=2))
    return root


@pytest.fixture(autouse=True)
def _in_the_workspace(root, monkeypatch):
    monkeypatch.chdir(root)


@pytest.fixture(scope="module")
def trained(root):
    return run("tiny", workspace=root, prefect=False)


def test_the_closing_table_and_the_page_show_every_attack(cli, trained):
    shown, page = cli("run", "tiny", "--no-prefect").stdout, trained.report.read_text()
    for text in (shown, page):
        assert "which is a clear gain" in text
        for label, attack in [("Clean", "clean"), ("Critic attack", "critic"), ("MAD attack", "mad")]:
            assert re.search(rf"{label}.*{trained.summary['final']['returns'][attack]:.1f} \(", text)
    assert 'alt="Return against radius"' in page
    assert [point["radius"] for point in trained.summary["final"]["by_radius"]] == [0, 0.075, 0.5]


@pytest.mark.parametrize("stage", ["generate", "rollout", "verify", "filter", "train", "evaluate", "plateau"])
def test_every_stage_replays_exactly(cli, trained, stage):
    assert "exactly what was stored" in cli("replay", trained.folder, "--round", 2, "--stage", stage).stdout


def test_a_stored_policy_scores_as_it_did_and_less_at_a_larger_radius(cli, trained, tmp_path):
    assert json.loads(cli("evaluate", trained.folder).stdout)["returns"] == trained.summary["final"]["returns"]
    shutil.copytree(trained.adapter, tmp_path / "copy")
    harder = json.loads(
        cli("evaluate", tmp_path / "copy", "--set", "evaluation.epsilon=1", "--set", "evaluation.size=6").stdout
    )
    assert harder["returns"]["clean"] == trained.summary["final"]["returns"]["clean"]
    assert harder["worst_return"] < trained.summary["final"]["worst_return"]


def test_inspect_lists_a_rounds_episodes(cli, trained):
    listed = [json.loads(line) for line in cli("inspect", trained.folder, "--round", 2, "--json").stdout.splitlines()]
    assert listed == [row for row in trained.table("verdicts").to_pylist() if row["round"] == 2]
    assert "steps, until" in cli("inspect", trained.folder, "--limit", 1).stdout


def test_the_docs_example_plays_the_policy_as_evaluation_does(cli):
    finished = run("balance", prefect=False)
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "control.md").read_text(), re.DOTALL)
    exec(code.replace("data/runs/sa-ppo", str(finished.folder)), names := {})
    env = gymnasium.make("CartPole-v1", max_episode_steps=30)
    stored = Run(finished.folder).table("evaluation").to_pylist()
    seed = pandas.read_parquet(finished.folder / "splits" / "validation.parquet").seed[0]
    observation, total, ended = env.reset(seed=int(seed))[0], 0, False
    while not ended:
        observation, reward, *ends, _ = env.step(int(names["act"](observation).argmax()))
        total, ended = total + reward, any(ends)
    assert total == next(row["reward"] for row in stored if (row["round"], row["attack"]) == (1, "clean"))


@pytest.mark.parametrize(
    ("fault", "status", "said"),
    [("null", 0, "a resume will be exact"), ("unseeded", 1, "not repeat itself"), ("no_reward", 1, "earns no reward")],
)
def test_check_plays_the_environment(cli, fault, status, said):
    result = cli("check", "tiny", "--set", f"environment.options.fault={fault}")
    assert (result.returncode, said in result.stdout) == (status, True)


@pytest.mark.parametrize(
    ("name", "settings", "said"),
    [
        ("tiny", ["environment.name=Hoper-v5"], "Did you mean 'Hopper-v5'"),
        ("tiny", ["environment.name=Hopper-v99"], "Gymnasium has no 'Hopper-v99'"),
        ("tiny", ["environment.name=FrozenLake-v1"], "observes Discrete"),
        ("tiny", ["environment.name=missing.py:make"], "missing.py: cannot be read"),
        ("tiny", [f"environment.name={FILE}:control_settings"], "returned dict"),
        ("tiny", ["environment.options.actions=text"], "acts in Text"),
        ("tiny", ["environment.max_episode_steps=null"], "has no time limit"),
        ("balance", ["environment.options.colour=red"], "colour"),
        ("tiny", ["lora.rank=4"], "It is for a language model"),
        ("tiny", ["algorithm.name=grpo"], "Choose from: ppo, sa-ppo"),
        ("tiny", ["algorithm.name=ppo", "algorithm.robustness.epsilon=1"], "a key of sa-ppo"),
        ("tiny", ["algorithm.pgd_steps=3"], "algorithm.robustness.pgd_steps"),
        ("tiny", ["algorithm.robustness.epsilon=-1"], "greater than or equal to 0"),
        ("tiny", ["algorithm.robustness.epsilon={start: 1}"], "needs an end"),
        ("tiny", ["algorithm.robustness.pgd_steps=2.5"], "whole numbers"),
        ("tiny", ["algorithm.robustness.adversarial_ratio=0.001"], "would attack none"),
        ("tiny", ["training.minibatches=1000"], "two steps or more"),
        ("tiny", ["sampler.n_envs=1000", "sampler.n_steps=1000000"], "the limit is"),
        ("tiny", ["evaluation.epsilon=0"], "turns the attacks off"),
        ("tiny", [f"environment.name={FILE}:Spaceless"], "should set both"),
        (
            "text",
            ["algorithm.name=dapo", "max_samples=9999", "algorithm.robustness.epsilon={start: 0, end: 1}"],
            "Give algorithm.robustness.max_updates",
        ),
        ("text", ["algorithm.name=sa-ppo"], "set algorithm.robustness"),
        ("text", ["algorithm.robustness=true", "training.minibatches=8"], "would attack none"),
        ("text", ["algorithm.robustness=true", "model.parallel=fsdp"], "attack on the embeddings"),
        ("text", ["algorithm.name=dpo", "algorithm.robustness=true"], "a key of grpo, dapo, ppo"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(cli, tmp_path, name, settings, said):
    options = [part for setting in settings for part in ("--set", setting)]
    assert_refused(cli("run", name, *options, "--out", tmp_path / "run", "--no-prefect"), said)
    assert not (tmp_path / "run").exists()


def test_what_only_a_language_model_has_is_refused(cli, trained, tmp_path):
    assert_refused(cli("run", "tiny", "--continual", "--no-prefect"), "only for language models")
    assert_refused(cli("run", "text", "--set", f"lora.start={trained.adapter}"), "is a control policy")
    supervised = f"algorithm={{name: sft, data: rollouts, run: {trained.folder}}}"
    assert_refused(cli("run", "text", "--set", supervised), "has no answers to train on")
    assert_refused(cli("export", trained.folder, tmp_path / "out"), "is a control policy")
    assert_refused(cli("evaluate", trained.folder, "--benchmark", "gsm8k"), "is a control policy")
    assert_refused(cli("evaluate", "some/model", "--pipeline", "tiny"), "only for language models")
    assert_refused(cli("inspect", trained.folder, "--verdict", "wrong"), "no family or verdict")


def test_the_name_alone_turns_the_attack_off():
    assert (
        PipelinesFile(ROOT / "pipelines.yaml", settings_class).resolve("sa-ppo", ["algorithm.name=ppo"]).robustness
        is None
    )


def test_the_docs_list_every_key():
    def keys_of(values, outer=""):
        for key, value in values.items():
            is_section = value and isinstance(value, dict) and "schedule" not in value
            yield from keys_of(value, f"{outer}{key}.") if is_section else [f"{outer}{key}"]

    pages = "".join((ROOT / "docs" / name).read_text() for name in ("control.md", "algorithms/sa-ppo.md"))
    cells = re.findall(r"^\| (`[^|]*) \|", pages, re.MULTILINE)
    listed = {key for cell in cells for key in re.findall(r"`([\w.]+)`", cell)}
    assert set(keys_of(ControlPipeline.model_validate(control_settings()).model_dump())) <= listed


def test_a_comparison_reports_clean_and_attacked_returns(cli, root, monkeypatch):
    def start_here(arm, *_):
        run(arm.plan.name, arm.overrides, out=arm.folder.path, prefect=False)
        return ChildProcess(["true"])

    monkeypatch.setattr("verigrad.experiments.arms.start_subprocess", start_here)
    assert cli("compare", "both", "--no-prefect").returncode == 0
    reports = root / "reports" / "both"
    results = json.loads((reports / "full_results.json").read_text())
    finals = {
        name: [Run(root / each["folder"]).summary["final"] for each in arm["runs"]]
        for name, arm in results["arms"].items()
    }
    clean, worst = results["differences"]
    for found, score in [
        (clean, lambda final: final["returns"]["clean"]),
        (worst, lambda final: final["worst_return"]),
    ]:
        expected = (sum(map(score, finals["sa-ppo"])) - sum(map(score, finals["still"]))) / 2
        assert found["difference"] == pytest.approx(expected)
        assert found["interval"][0] < expected < found["interval"][1]
    assert all(
        (reports / name).exists()
        for name in re.findall(r"\]\((.*png)\)", (reports / "COMPARISON_REPORT.md").read_text())
    )
    assert (reports / "return_by_radius.png").exists()
    assert "clean,random,critic,mad,worst" in (reports / "comparison_table.csv").read_text()
    assert_refused(cli("compare", "unfair", "--no-prefect"), "evaluation.epsilon differs")
