"""`verigrad compare`: what it refuses, what it runs, and what it writes."""

import csv
import json
import signal
import threading
from pathlib import Path

import pytest
from tiny import ROOT, assert_refused, has_an_e, tiny_settings

from verigrad import Run
from verigrad.config.pipelines_file import PipelinesFile
from verigrad.control.comparison_view import ControlComparisonView
from verigrad.experiments.launch import Launch, run_directly
from verigrad.experiments.plans import kind_of, settings_class, stored_pipeline
from verigrad.experiments.workspace import Workspace
from verigrad.report import plots
from verigrad.report.comparison_view import who_wins
from verigrad.store.files import read_json, write_json
from verigrad.util.processes import ChildProcess

ARMS = {"grpo": None, "dapo": {"algorithm": {"name": "dapo", "group_size": 2}}, "sft": {"algorithm": {"name": "sft"}}}


@pytest.fixture
def declare(tmp_path, monkeypatch, model_folder):
    monkeypatch.chdir(tmp_path)

    def declare(**changes):
        comparison = {"extends": "tiny", "seeds": [0, 1], "samples": 32, "arms": ARMS} | changes
        content = {"pipelines": {"tiny": tiny_settings(model_folder)}, "comparisons": {"all": comparison}}
        Path("pipelines.yaml").write_text(json.dumps(content, indent=2))

    return declare


@pytest.fixture
def started(monkeypatch, use_verifier):
    """Runs go in this process, to save importing torch for each. test_deployments.py starts real ones."""
    use_verifier(has_an_e)
    runs = []

    def start_here(run, jobs, environment):
        runs.append((str(run), run.folder.baseline.exists()))
        run_directly(Launch(Workspace(Path()), run.plan.name, run.overrides, run.folder.path))
        return ChildProcess(["true"])

    monkeypatch.setattr("verigrad.experiments.arms.start_subprocess", start_here)
    return runs


def test_a_comparison_runs_each_arm_once_on_one_budget_and_reports_it(declare, started, cli):
    declare()
    result = cli("compare", "all", "--no-prefect")
    assert result.returncode == 0, result.stderr
    assert [has_baseline for _, has_baseline in started] == [False] + [True] * 5
    results = json.loads(Path("reports/all/full_results.json").read_text())
    runs = {name: arm["runs"] for name, arm in results["arms"].items()}
    assert {run["budget_used"] for each in runs.values() for run in each} == {32}
    assert {name: each[0]["samples"] for name, each in runs.items()} == {"grpo": 32, "dapo": 32, "sft": 8}
    # Dynamic sampling spent part of the budget on groups that it threw away.
    assert all(run["rounds"] < 4 for run in runs["dapo"])
    assert results["tasks"] == 8
    assert runs["grpo"][0]["curves"]["mean_reward"] != runs["grpo"][1]["curves"]["mean_reward"]
    means = {name: arm["mean"]["accuracy"] for name, arm in results["arms"].items()}
    for each in results["differences"]:
        assert each["difference"] == pytest.approx(means[each["arm"]] - means[each["against"]])

    with Path("reports/all/comparison_table.csv").open() as file:
        table = {(row["arm"], row["seed"]): row for row in csv.DictReader(file)}
    assert float(table["dapo", "1"]["accuracy"]) == runs["dapo"][1]["accuracy"]
    assert float(table["sft", "mean"]["peak_memory"]) > 2**20
    report = Path("reports/all/COMPARISON_REPORT.md").read_text()
    assert "no clear difference" in report
    assert "no clear difference" in result.stdout
    plots = list(Path("reports/all").glob("*.png"))
    assert len(plots) == 6
    assert all(f"({plot.name})" in report and plot.read_bytes().startswith(b"\x89PNG") for plot in plots)

    assert "The runs differ" not in report
    assert results["packages"] == runs["sft"][0]["code"]["packages"]
    stored = Path(runs["dapo"][1]["folder"], "adapter", "lineage.json")
    older = {"packages": results["packages"] | {"torch": "1.0"}, "training_code": "abc"}
    write_json(stored, read_json(stored) | {"code": runs["dapo"][1]["code"] | older})

    started.clear()
    declare(arms=ARMS | {"sft": {"algorithm": {"name": "sft"}, "training": {"learning_rate": 0.02}}})
    assert cli("compare", "all", "--no-prefect").returncode == 0
    assert [name for name, _ in started] == ["all/sft, seed 0", "all/sft, seed 1"]
    report = Path("reports/all/COMPARISON_REPORT.md").read_text()
    assert "; 1.0 in dapo, seed 1." in report
    assert report.count("The runs differ in") == 2
    assert "torch" not in json.loads(Path("reports/all/full_results.json").read_text())["packages"]


def test_set_ends_an_arm_before_its_budget(declare):
    declare(samples=160)
    pipelines = PipelinesFile(Path("pipelines.yaml"), settings_class)
    assert [pipelines.resolve("all/grpo", given).rounds for given in ([], ["rounds=2"])] == [10, 2]


def test_arms_are_compared_under_each_perturbation(declare, started, cli):
    shared = {"evaluation": {"perturbations": ["reordered", "embedding"], "epsilon": 1}}
    declare(samples=16, shared=shared, arms={"plain": None, "robust": {"algorithm": {"robustness": True}}})
    assert cli("compare", "all", "--no-prefect").returncode == 0
    results = json.loads(Path("reports/all/full_results.json").read_text())
    assert {name: found["tasks"] for name, found in results["perturbations"].items()} == {
        "reordered": 4,
        "embedding": 8,
    }
    table = list(csv.DictReader(Path("reports/all/comparison_table.csv").read_text().splitlines()))
    for arm, scores in results["perturbations"]["embedding"]["arms"].items():
        stored = [Run(run["folder"]).summary["perturbations"]["embedding"] for run in results["arms"][arm]["runs"]]
        assert scores["by_seed"] == [each["final"]["accuracy"] for each in stored]
        assert scores["untrained"] == stored[1]["baseline"]["accuracy"]
        assert scores["unchanged"] == pytest.approx(results["arms"][arm]["mean"]["accuracy"])
        tabled = [float(row["accuracy_embedding"]) for row in table if row["arm"] == arm]
        assert tabled == [*scores["by_seed"], sum(scores["by_seed"]) / 2]
    assert Path("reports/all/perturbations.png").read_bytes().startswith(b"\x89PNG")
    assert "| Embeddings attacked, 8 tasks | robust | plain |" in Path("reports/all/COMPARISON_REPORT.md").read_text()


DESK = {"environment": f"{ROOT}/examples/tasks/directory.py:Directory"}


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"samples": 40}, "40 is no multiple of the 16 that grpo draws"),
        ({"samples": 8}, "a round takes 16 samples"),
        ({"seeds": [3]}, "at least 2 items"),
        ({"seeds": [3, 3]}, "listed twice"),
        ({"arms": {"a": None}}, "at least 2 items"),
        ({"arms": {"a": None, "../b": None}}, "a name may hold"),
        ({"arms": {"a": None, "b": 3}}, "arms.b is 3"),
        ({"arms": {"a": None, "b": {"tasks": {"levels": [2]}}}}, "tasks.levels differs between the arms a and b"),
        (
            {"shared": {"tasks": {"families": ["syllogism"]}}, "arms": {"a": None, "b": {"episodes": DESK}}},
            "episodes.environment differs between the arms a and b",
        ),
        ({"arms": {"a": None, "b": {"seed": 4}}}, "seeds and samples decide 'seed'"),
        ({"arms": {"a": None, "b": {"extends": "tin"}}}, "Did you mean 'tiny'?"),
        ({"arms": {"a": None, "b": {"algorithm": {"name": "sft", "eps_low": 0}}}}, "not of sft"),
        ({"arms": {"a": None, "b": {"phases": {"x": {"rounds": 1}}}}}, "take 16 samples, and the budget is 32"),
        ({"shared": {"tasks": {"seed": 1}}}, "every seed the same training tasks"),
        ({"arms": {"a": None, "b": {"reward": {"verifiers": "exact"}}}}, "reward.verifiers differs"),
        ({"shared": {"evaluation": {"seed": None}}}, "every seed must answer the same tasks"),
        ({"shared": {"training": {"decay_fraction": 0.5}}}, "may end the run before its learning rate"),
        ({"shared": {"phases": {"x": {"rounds": 2}}}}, "in dapo could spend the samples of its later phases"),
        ({"arms": {"a": None, "b": {"algorithm": {"robustness": True}}}}, "evaluation.perturbations differs"),
        ({"training": {}}, "go under 'shared' or an arm"),
    ],
)
def test_an_unfair_or_faulty_comparison_is_refused_before_it_starts(declare, cli, changes, words):
    declare(**changes)
    result = cli("compare", "all", "--no-prefect")
    assert_refused(result, "pipelines.yaml:", words)
    assert "pipelines.yaml: " not in result.stderr
    assert not Path("data").exists()


def test_a_run_that_fails_does_not_hold_up_the_others(declare, cli, monkeypatch):
    tried = []

    def start(run, *_):
        tried.append(str(run))
        return ChildProcess(["false" if run.arm == "dapo" else "true"])

    declare()
    monkeypatch.setattr("verigrad.experiments.arms.start_subprocess", start)
    result = cli("compare", "all", "--no-prefect", "--jobs", 6)
    assert (result.returncode, tried) == (1, [f"all/{arm}, seed {seed}" for seed in (0, 1) for arm in ARMS])
    assert "all/dapo, seed 0; all/dapo, seed 1." in result.stderr
    assert not Path("reports").exists()


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM], ids=str)
def test_an_interrupted_comparison_stops_its_runs_and_starts_no_more(declare, cli, monkeypatch, stop):
    processes = []

    def start(*_):
        # Once the first has failed, the third takes its place.
        processes.append(ChildProcess(["sleep", "600"] if processes else ["false"]))
        if len(processes) == 3:
            threading.Timer(0.5, signal.pthread_kill, [threading.main_thread().ident, stop]).start()
        return processes[-1]

    declare()
    monkeypatch.setattr("verigrad.experiments.arms.start_subprocess", start)
    result = cli("compare", "all", "--no-prefect", "--jobs", 2)
    assert (result.returncode, "Interrupted" in result.stderr) == (1, True)
    assert [process.returncode for process in processes] == [1, -signal.SIGTERM, -signal.SIGTERM]


def test_the_conclusion_names_winners_in_either_direction():
    pairs = [("b", "a", 1), ("c", "a", 0), ("c", "b", -1)]
    differences = [{"arm": a, "against": b, "direction": d} for a, b, d in pairs]
    assert who_wins(differences) == "b is better than a, c. Between any other two there is no clear difference."


def test_a_conclusion_on_returns_says_which_verdict_is_under_attack():
    found = [{"measure": name, "arm": "b", "against": "a", "direction": d} for name, d in [("clean", 0), ("worst", 1)]]
    assert ControlComparisonView().conclusion({"differences": found}) == (
        "With no attack: There is no clear difference between any two arms. Under the worst attack: b is better than a."
    )


def test_each_arm_of_the_ablation_adds_one_switch_and_the_last_is_dapo():
    shipped = PipelinesFile(ROOT / "pipelines.yaml", settings_class)
    rules = [shipped.resolve(f"dapo-ablation/{arm}").algorithm for arm in shipped.comparison("dapo-ablation").arms]
    added = [[key for key, value in rules[i + 1] if value != getattr(rules[i], key)] for i in range(len(rules) - 1)]
    assert added == [
        ["overlong_filtering"],
        ["eps_high"],
        ["overlong_punishment"],
        ["aggregation"],
        ["dynamic_sampling"],
    ]
    dapo = shipped.resolve("dapo-ablation/grpo", ["algorithm={name: dapo, overlong_filtering: true}"]).algorithm
    assert rules[-1].model_dump(exclude={"name"}) == dapo.model_dump(exclude={"name"})


def test_a_plots_percentages_are_where_their_ticks_are(monkeypatch):
    drawn = {}
    monkeypatch.setattr(plots, "finish", lambda axes, name, title: drawn.setdefault(name, axes))
    results = json.loads((ROOT / "reports/text-robustness/full_results.json").read_text())
    config = stored_pipeline(next(iter(results["arms"].values()))["config"])
    kind_of(config).comparison_view.plots(results)
    axis = drawn["accuracy_by_time"].yaxis
    axis.set_ticks([0.475, 0.55])
    assert [label.get_text() for label in axis.get_ticklabels()] == ["47.5%", "55%"]


@pytest.mark.slow
def test_a_comparison_mends_a_damaged_run_and_replaces_no_file_of_the_users(declare, started, cli):
    declare(samples=16, arms={name: ARMS[name] for name in ("grpo", "sft")})
    mine = Path("reports/all/gains.png")
    mine.parent.mkdir(parents=True)
    mine.write_text("Mine.")
    assert_refused(cli("compare", "all", "--no-prefect"), f"{mine}: would be replaced")
    assert mine.read_text() == "Mine."
    mine.unlink()

    (weights,) = Path("data/comparisons/all/grpo").glob("seed-1-*/adapter/adapter_model.safetensors")
    whole = weights.read_bytes()
    weights.write_bytes(whole[:-64] + bytes(64))
    started.clear()
    assert cli("compare", "all", "--no-prefect").returncode == 0
    assert [name for name, _ in started] == ["all/grpo, seed 1"]
    assert weights.read_bytes() == whole
