"""A comparison with a grid: which arms go on, what they may see, and what is reported of the winner."""

import json
import shutil
from contextlib import closing
from pathlib import Path

import pytest
from environments import control_settings
from ruamel.yaml import YAML
from served import serving
from tiny import BY_LENGTH, ROOT, Killed, assert_refused, command, files_of, has_an_e, make_job, tiny_settings

from verigrad.config.comparison import Comparison
from verigrad.experiments.arms import Arms
from verigrad.experiments.halving import halve, score_file, stops_of
from verigrad.experiments.launch import Launch, run_directly
from verigrad.experiments.plans import resolve_plan
from verigrad.experiments.trial import run_trial
from verigrad.experiments.workspace import Workspace
from verigrad.loop.summary import read_curves
from verigrad.report.search_view import verdict
from verigrad.store.files import read_json
from verigrad.util.processes import ChildProcess

RATE = "training.learning_rate"
# The third diverges in its first round.
RATES = [1e-9, 0.03, 1e30, 1e-8]


@pytest.fixture
def declare(tmp_path, monkeypatch, model_folder):
    monkeypatch.chdir(tmp_path)

    def declare(pipeline=None, **changes):
        comparison = {"extends": "tiny", "seeds": [0, 1], "samples": 32, "grid": {RATE: RATES}} | changes
        content = {"pipelines": {"tiny": pipeline or tiny_settings(model_folder)}, "comparisons": {"all": comparison}}
        Path("pipelines.yaml").write_text(json.dumps(content, indent=2))

    return declare


@pytest.fixture
def started(monkeypatch, use_verifier, without_plots):
    """Runs go in this process, to save importing torch for each."""
    use_verifier(has_an_e)
    runs = []

    def start_here(run, jobs, environment):
        runs.append((run.arm, run.seed, run.stop))
        launch = Launch(Workspace(Path()), run.plan.name, run.overrides, run.folder.path)
        if run.stop:
            with launch.locked():
                run_trial(launch.job, run.stop)
        else:
            run_directly(launch)
        return ChildProcess(["true"])

    monkeypatch.setattr("verigrad.experiments.arms.start_subprocess", start_here)
    return runs


@pytest.mark.parametrize(
    ("budget", "draws", "halvings", "stops"),
    [
        (1024, [64] * 8, 2, [256, 512, 1024]),
        (1024, [64] * 8, 0, [1024]),
        (1024, [64] * 4, 5, [512, 1024]),
        (1024, [64] * 2, 2, [1024]),
        (240, [16, 24] * 4, 2, [96, 144, 240]),
        (48, [16, 24] * 4, 2, [48]),
    ],
)
def test_a_stop_is_a_whole_number_of_every_arms_rounds(budget, draws, halvings, stops):
    assert stops_of(budget, draws, halvings) == stops


def halved(**curves):
    asked = []

    def score(arms, stop):
        asked.append(("".join(arms), stop))
        return {arm: curves[arm][stop - 1] for arm in arms}

    return "".join(halve(list(curves), [1, 2, 3], score).ranked), asked


def test_the_better_half_goes_on_and_the_last_score_chooses():
    ranked, asked = halved(a=[1, 9, 9], b=[5, 6, 7], c=[4, 7, 6], d=[3, 5, 9], e=[2, 9, 9])
    assert asked == [("abcde", 1), ("bcd", 2), ("cb", 3)]
    assert ranked == "bcdea"


def test_a_tie_goes_to_the_arm_that_was_ahead():
    assert halved(a=[1, 5, 5], b=[2, 5, 5], c=[1, 5, 5], d=[0, 5, 5], e=[0, 5, 5])[0] == "bacde"


def test_dropped_arms_take_the_places_of_those_that_diverge():
    ranked, asked = halved(a=[9, None], b=[8, None], c=[-2, -1, 0], d=[None])
    assert (ranked, asked) == ("c", [("abcd", 1), ("ab", 2), ("c", 2), ("c", 3)])


def test_a_run_that_paused_ends_on_the_bytes_of_one_that_did_not(model_folder, tmp_path, use_verifier):
    use_verifier(has_an_e)
    settings = {"rounds": 4, "training": {"decay_fraction": 1}, "evaluation": {"validation_size": 40}}

    def trial(name, *stops, **changes):
        for stop in stops:
            job = make_job(model_folder, tmp_path / name, **settings | changes)
            with job.folder.locked(), closing(job):
                run_trial(job, stop)
        return job, {stop: read_json(score_file(job.folder, stop))["score"] for stop in stops}

    whole = make_job(model_folder, tmp_path / "whole", **settings)
    whole.run()
    first, _ = trial("paused", 16)
    assert first.folder.finished_rounds() == 1
    paused, scores = trial("paused", 16, 48, 64)
    expected, found = files_of(whole.folder.path), files_of(paused.folder.path)
    assert {"adapter/adapter_model.safetensors", "rounds/metrics/0000004.parquet"} < found.keys()
    assert [name for name in found if found[name] != expected[name]] == ["summary.json"]
    assert not [name for name in found if name.startswith(("holdout", "benchmarks"))]

    # Rounds 1 and 3 have no validation of their own, and their scores are those that one would give.
    each, _ = trial("validated", 64, evaluation={"validation_size": 40, "every": 1})
    curve = {row.get("budget_used"): row["validation_accuracy"] for row in read_curves(each.folder, each.plan.kind)}
    assert scores == {stop: curve[stop] for stop in scores}
    assert len(set(scores.values())) > 1
    # A score that a kill has lost is found again, even from a run that has gone further.
    shutil.rmtree(score_file(paused.folder, 16).parent)
    assert trial("paused", 48, 16, 64)[1] == scores
    assert files_of(paused.folder.path) == found


def kill(*_, **__):
    raise Killed


def test_a_search_chooses_on_validation_and_tests_the_winner_on_fresh_seeds(
    declare, started, cli, model_folder, monkeypatch
):
    learning = {"prompts_per_round": 8, "minibatches": 4, "warmup_updates": 0, "learning_rate": 1e-9}
    changes = {"algorithm": {"group_size": 16}, "sampler": {"max_new_tokens": 2}, "training": learning}
    declare(tiny_settings(model_folder, evaluation={"size": 40, "validation_size": 24}, **changes), samples=1024)
    slowest, winner, diverging, slow = (f"learning_rate-{rate}" for rate in ("1e-09", "0.03", "1e30", "1e-08"))

    # After the first arm's last round, and before its score is stored.
    with monkeypatch.context() as patch:
        patch.setattr("verigrad.experiments.trial.write_summary", kill)
        with pytest.raises(Killed):
            cli("compare", "all", "--no-prefect")
    started.clear()
    result = cli("compare", "all", "--no-prefect")
    assert result.returncode == 0, result.stderr
    assert started == [
        *((arm, 1000, 512) for arm in (slowest, winner, diverging, slow)),
        *((arm, 1000, 1024) for arm in (slowest, winner)),
        *((arm, seed, None) for seed in (0, 1) for arm in ("unchanged", winner)),
    ]
    scored = {path.parent.name.rpartition("-")[0] for path in Path("data/comparisons").rglob("holdout")}
    assert scored == {"seed-0", "seed-1"}

    results = read_json(Path("reports/all/full_results.json"))
    search, report = results["search"], Path("reports/all/COMPARISON_REPORT.md").read_text()
    assert (list(results["arms"]), list(search["arms"])) == (["unchanged", winner], [winner, slowest, slow, diverging])
    optimistic, honest = search["arms"][winner]["scores"][-1], results["arms"][winner]["mean"]["accuracy"]
    for text in (report, result.stdout):
        assert f"Search score: {optimistic:.1%} on validation" in text
        assert f"Honest score: {honest:.1%} on the hold-out" in text
        for words in ("dropped at 512", "diverged by 512", "lost at the end", "it is clearly better than"):
            assert words in text
    assert YAML().load(report.split("```")[1]) == {"training": {"learning_rate": 0.03}}
    assert "\ntraining:\n  learning_rate: 0.03\n" in result.stdout

    started.clear()
    assert cli("compare", "all", "--no-prefect").stdout == result.stdout
    assert not started


def test_a_winner_that_is_the_unchanged_pipeline_is_run_once_and_called_so(declare, started, cli):
    declare(samples=16, grid={RATE: [0.01, 1e30]})
    result = cli("compare", "all", "--no-prefect")
    assert "which is the unchanged pipeline. It found nothing better." in result.stdout
    assert [seed for _, seed, stop in started if not stop] == [0, 1]


def test_a_control_pipeline_is_searched_by_its_returns(declare, started, cli):
    declare(control_settings(), samples=48, grid={RATE: [1e-3, 0.03, 0.1]})
    result = cli("compare", "all", "--no-prefect")
    assert [stop for _, _, stop in started] == [24] * 3 + [48] * 2 + [None] * 4
    results = read_json(Path("reports/all/full_results.json"))
    assert f"Honest score: {results['arms'][results['search']['winner']]['mean']['clean']:,.1f} on" in result.stdout


def test_a_search_in_which_all_diverge_says_so(declare, started, cli):
    declare(samples=16, grid={RATE: [1e30, 1e31]})
    result = cli("compare", "all", "--no-prefect")
    assert (result.returncode, "every arm of the grid has diverged" in result.stderr) == (1, True)


@pytest.mark.parametrize(
    ("directions", "words"),
    [([0], "not clearly better"), ([-1], "clearly worse"), ([1, -1], "not clearly better"), ([0, 1], "is clearly b")],
)
def test_the_verdict_follows_the_intervals(directions, words):
    differences = [{"direction": each} for each in directions]
    assert words in verdict({"search": {"winner": "a", "is_unchanged": False}, "differences": differences})


def test_an_arm_of_a_fitted_pipeline_is_that_pipeline_with_its_keys_set(declare, model_folder):
    grid = {"algorithm.group_size": [4, 16], RATE: [1e-3]}
    declare({"model": str(model_folder), "tasks": str(ROOT / "examples/files/tickets.csv")}, samples=512, grid=grid)
    pipelines = Workspace(Path()).pipelines
    budget = {"rounds": True, "max_samples": True, "plateau": True, "evaluation": {"seed"}}
    for arm, values in {"unchanged": {}, **pipelines.comparison("all").combinations}.items():
        own = resolve_plan(pipelines, f"all/{arm}").config
        pasted = resolve_plan(pipelines, "tiny", [f"{key}={value}" for key, value in values.items()]).config
        assert own.model_dump(exclude=budget) == pasted.model_dump(exclude=budget)
        assert (own.algorithm.name, own.rounds * own.samples_a_draw) == ("maxrl", 512)


def test_arms_are_scored_alike_though_their_own_evaluation_would_be_fitted_otherwise(
    declare, model_folder, monkeypatch
):
    monkeypatch.setattr("verigrad.text.fitting._WORK_OF_SCORING", 1e9)
    pipeline = {"model": str(model_folder), "tasks": str(ROOT / "examples/files/tickets.csv")}
    declare(pipeline, samples=512, grid={"prompt.examples": [0, 5]})
    workspace = Workspace(Path())
    plain, pasted = (resolve_plan(workspace.pipelines, "tiny", each).config for each in ([], ["prompt.examples=0"]))
    assert plain.evaluation.k != pasted.evaluation.k
    assert resolve_plan(workspace.pipelines, "all/examples-0").config.evaluation.k == plain.evaluation.k
    Arms(workspace, "all")


def test_arms_have_distinct_names_that_are_folders_and_show_no_key():
    secret = [{"name": "j.py:f", "options": {"api_key": "sk-0123456789abcdefghij"}}]
    grids = [
        {"prompt.system": ["a", "A", "../b", "c" * 200]},
        {"a.b": [1, "1"]},
        {"reward.verifiers": [secret, "auto"]},
    ]
    for grid in grids:
        names = Comparison(samples=1, grid=grid).combinations
        assert len({name.lower() for name in names}) == len(*grid.values())
        assert not [name for name in names if "/" in name or "sk-" in name or len(name) > 100]


@pytest.mark.parametrize(
    ("changes", "line", "words"),
    [
        (
            {"grid": {"lora.rank": [4], "training.learning_rat": [1, 2]}},
            'learning_rat"',
            "Did you mean 'learning_rate'?",
        ),
        ({"grid": {"lora.rank": [4], "trainig.epochs": [1, 2]}}, "trainig", "Did you mean 'training'?"),
        ({"grid": {"lora.rank": [4], RATE: [1, -1]}}, RATE, "training.learning_rate is -1"),
        ({"grid": {"lora.rank": [4, 8], RATE: 0.1}}, RATE, "the values to try"),
        ({"grid": {"lora": {"rank": [4, 8]}}}, '"lora"', "expected a dotted key"),
        ({"grid": {"lora.": [4, 8]}}, "lora.", "expected a dotted key"),
        ({"grid": {RATE: [1, 1.0]}}, RATE, "listed twice"),
        ({"grid": {RATE: [1]}}, "grid", "2 to 64 combinations, and has 1"),
        ({"grid": {RATE: list(range(9)), "lora.rank": list(range(9))}}, "grid", "and has 81"),
        ({"grid": {"lora": [{}, {"alpha": 2}], "lora.rank": [4]}}, "grid", "lora.rank is a part of lora"),
        ({"grid": {"lora.rank": [4], "rounds": [1, 2]}}, '"rounds": [', "seeds and samples decide 'rounds'"),
        ({"grid": {"tasks.levels": [1, 2]}}, "tasks.levels", "tasks.levels differs"),
        ({"grid": {"algorithm.group_size": [4, 3]}}, '"samples"', "32 is no multiple of the 12"),
        ({"arms": {"a": None, "b": None}}, "grid", "not both"),
        ({"search_seeds": [1, 2]}, '"seeds"', "seed 1 is in search_seeds too"),
        ({"halvings": 6}, "halvings", "less than or equal to 5"),
    ],
)
def test_a_faulty_grid_is_refused_at_its_line(declare, cli, changes, line, words):
    declare(**changes)
    result = cli("compare", "all", "--no-prefect")
    assert_refused(result, words)
    number = int(result.stderr.partition("pipelines.yaml:")[2].partition(":")[0])
    assert line in Path("pipelines.yaml").read_text().splitlines()[number - 1]
    assert not Path("data").exists()


@pytest.mark.slow
@pytest.mark.parametrize("options", [["--no-prefect", "--jobs", 2], []], ids=["directly", "under the flows of 0.1.0"])
def test_a_search_in_processes(declare, model_folder, tmp_path, options):
    for folder in ("flows", "tasks"):
        shutil.copytree(ROOT / "tests/data/stored/0.1.0" / folder, folder)
    declare(tiny_settings(model_folder, **BY_LENGTH), grid={RATE: [0.01, 0.02, 1e30]})
    result = command("compare", "all", *options, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    search = read_json(Path("reports/all/full_results.json"))["search"]
    assert [(arm["last_stop"], arm["diverged"]) for arm in search["arms"].values()] == [(32, False)] * 2 + [(16, True)]
    assert not list(Path("data/comparisons").glob("*/*/seed-1000-*/holdout"))


@pytest.mark.slow
def test_workers_take_a_searchs_runs(declare, model_folder, tmp_path):
    assert command("init", tmp_path).returncode == 0
    declare(tiny_settings(model_folder, **BY_LENGTH), samples=16, grid={RATE: [0.01, 1e30]})
    with serving(tmp_path) as served:
        assert "It found nothing better" in served.command("compare", "all", "--workers", program="verigrad")
        names = {run["name"] for run in served.runs_of("(arms)") if run["state"]["type"] == "COMPLETED"}
    searched = {f"all/learning_rate-{rate}@16 seed=1000" for rate in ("0.01", "1e30")}
    assert names == {*searched, "all/unchanged seed=0", "all/unchanged seed=1"}
