"""Each reward's own score and each logged metric, in a run's tables, its report and `inspect`."""

import contextlib
import json
from html import unescape
from pathlib import Path

import pandas
import pytest
from reporting import view_and_curves, write_metrics_and_plots
from tiny import tiny_settings, write_pipelines

import verigrad
from verigrad.report.plots import draw_curves
from verigrad.store.run_folder import RunFolder

MARKUP = r"<b>$\x$</b> *late*"
REWARDS = f"""
import time

def has(completion, letter):
    return float(letter in completion)

def late(completions, trainer_state, log_metric, log_extra, **kwargs):
    log_metric("clock", time.time())
    log_extra("length", [len(text) for text in completions])
    if trainer_state.global_step < 1:
        return [None] * len(completions)
    for text in completions:
        log_metric({MARKUP!r}, len(text))
    return [len(text) / 100 if len(text) % 2 else None for text in completions]
"""
VERIFIERS = [
    {"name": "r.py:has", "options": {"letter": "e"}, "decides": True, "pass_mark": 1},
    {"name": "r.py:has", "options": {"letter": "a"}, "weight": 0.5},
    {"name": "r.py:late", "weight": 2},
]
COLUMNS = ["rewards/has", "rewards/has-2", "rewards/late"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory, model_folder):
    root = tmp_path_factory.mktemp("rewards")
    (root / "r.py").write_text(REWARDS)
    write_pipelines(root, tiny=tiny_settings(model_folder, rounds=2, reward={"verifiers": VERIFIERS}))
    with contextlib.chdir(root):
        yield verigrad.run("tiny", prefect=False)


def table(run, name):
    return pandas.read_parquet(run.folder / "rounds" / name)


def test_pandas_reads_each_rewards_column_though_one_gave_no_score_in_the_first_round(trained):
    verdicts, metrics, texts = table(trained, "verdicts"), table(trained, "metrics"), table(trained, "rollouts")
    assert list(verdicts["rewards/has-2"]) == [float("a" in text) for text in texts["completion"]]
    assert list(verdicts["reward"]) == pytest.approx(list(verdicts[COLUMNS].fillna(0) @ [1, 0.5, 2]))
    assert list(metrics["rewards/late"].isna()) == [True, False]
    assert verdicts[verdicts["round"] == 2]["rewards/late"].isna().any()
    means = verdicts.groupby("round")[COLUMNS].mean()
    assert metrics[COLUMNS].to_numpy() == pytest.approx(means.to_numpy(), nan_ok=True)


def test_a_metric_that_is_first_logged_in_a_later_round_is_the_mean_of_its_values(trained):
    logged = pandas.json_normalize(table(trained, "metrics")["logged_metrics"].map(json.loads))
    lengths = table(trained, "rollouts").query("round == 2")["completion"].str.len()
    assert list(logged[MARKUP]) == pytest.approx([float("nan"), lengths.mean()], nan_ok=True)


def test_each_is_a_curve_whose_name_stays_text(trained):
    plots = draw_curves(*view_and_curves(RunFolder(trained.folder)), "png")
    titles = ["Reward: has", "Reward: has-2", "Reward: late", "Logged: clock", f"Logged: {MARKUP}"]
    assert set(titles) <= {plot.title for plot in plots}
    page = trained.report.read_text()
    assert all(title in unescape(page) for title in titles)
    assert MARKUP not in page


def test_inspect_shows_each_score(trained, cli):
    row = json.loads(cli("inspect", trained.folder, "--json", "--limit", 1).stdout)
    has_e, has_a = (int(letter in row["completion"]) for letter in "ea")
    assert row["scores"] == {"has": has_e, "has-2": has_a, "late": None}
    assert row["logged_extra"] == {"length": len(row["completion"])}
    assert f"Rewards: has {has_e}, has-2 {has_a}, late -\n" in cli("inspect", trained.folder, "--limit", 1).stdout


@pytest.mark.parametrize("stage", ["verify", "train"])
def test_a_replay_agrees_though_the_time_was_logged(trained, cli, stage):
    result = cli("replay", trained.folder, "--round", 2, "--stage", stage)
    assert "gives exactly what was stored" in result.stdout, result.stderr


def test_dvcs_metrics_have_the_last_validation_score(trained):
    write_metrics_and_plots(RunFolder(trained.folder), Path("reports"))
    figures = json.loads(Path("reports/metrics.json").read_text())
    assert figures["validation"] == table(trained, "metrics")["validation_accuracy"].iloc[-1]
