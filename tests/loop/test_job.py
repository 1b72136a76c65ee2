"""Whole runs on a tiny model."""

import json
import logging
import math
import shutil
from dataclasses import replace

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from reporting import write_report
from safetensors.torch import load_file
from tiny import adapter_bytes, counting_rollouts, has_an_e, make_job, make_model

from verigrad.problems.verifiers.verdict import right, wrong
from verigrad.store.files import TableError
from verigrad.store.run_folder import ROUND_TABLES, RunFolder
from verigrad.text.stages import TEXT_STAGES
from verigrad.util.errors import InputError

PLAIN = TEXT_STAGES


def summary_of(folder):
    return json.loads(folder.summary.read_text())


def rounds_table(job, name):
    return pd.read_parquet(job.folder.rounds / name)


def with_validation_scores(scores):
    """Stages whose validation accuracy in round n is scores[n] eighths."""

    def evaluate(runtime, number, tasks, policy_name, samples):
        table = PLAIN.evaluate(runtime, number, tasks, policy_name, samples)
        if policy_name != "current":
            return table
        correct = pa.array([index < scores[number] for index in range(len(table))])
        return table.set_column(table.column_names.index("correct"), "correct", correct)

    return replace(TEXT_STAGES, evaluate=evaluate)


@pytest.mark.parametrize("algorithm", ["grpo", "dapo"])
def test_a_run_learns_its_reward(run, algorithm):
    job = run(
        rounds=12,
        algorithm={"name": algorithm, "group_size": 8},
        sampler={"max_new_tokens": 2},
        training={"learning_rate": 0.02},
        evaluation={"size": 40, "k": 4, "every": 12},
    )
    summary = summary_of(job.folder)
    assert summary["final"]["avg_at_k"] > summary["baseline"]["avg_at_k"] + 0.25


def test_a_run_folder_holds_every_table_and_the_summary(run):
    job = run(prompt={"examples": 1})
    summary = summary_of(job.folder)
    assert (summary["format_version"], summary["status"], summary["rounds"]) == (1, "completed", 3)
    for name in ("baseline", "final", "best"):
        low, high = summary[name]["interval"]
        assert (summary[name]["n"], summary[name]["k"]) == (8, 2)
        assert low <= summary[name]["accuracy"] <= high
    sizes = {name: len(rounds_table(job, name)) for name in ROUND_TABLES}
    assert sizes == {"tasks": 12, "rollouts": 48, "verdicts": 48, "batch": 48, "metrics": 3, "evaluation": 24}
    assert rounds_table(job, "rollouts").groupby("round").policy_version.max().tolist() == [0, 2, 4]

    sets = [pd.read_parquet(job.folder.split(name)).question for name in ("examples", "validation", "holdout")]
    assert pd.concat([*sets, rounds_table(job, "tasks").question]).is_unique


def test_the_seed_decides_the_adapter(run):
    assert adapter_bytes(run("a")) == adapter_bytes(run("b")) != adapter_bytes(run("c", seed=1))


def test_the_holdout_steers_nothing(run):
    assert adapter_bytes(run("a")) == adapter_bytes(run("b", evaluation={"size": 20, "k": 3}))


def test_the_plain_path_trains_the_same_adapter(run):
    fast, plain = run("fast", rounds=1), run("plain", rounds=1, model={"fast_path": False})
    assert (summary_of(fast.folder)["fast_path"], summary_of(plain.folder)["fast_path"]) == (True, False)
    weights = [load_file(job.folder.adapters["final"] / "adapter_model.safetensors") for job in (fast, plain)]
    torch.testing.assert_close(*weights, atol=1e-3, rtol=0)


def test_dynamic_sampling_refills_from_the_unchanged_policy(run):
    job = run(rounds=1, algorithm={"name": "dapo", "group_size": 2})
    rollouts, verdicts, batch = (rounds_table(job, name) for name in ("rollouts", "verdicts", "batch"))
    with_signal = [group for group, rewards in verdicts.groupby("group").reward if rewards.nunique() > 1]
    assert rollouts.group.nunique() > 4
    assert batch.group.unique().tolist() == with_signal[:4]
    assert with_signal[3] >= rollouts.group.nunique() - 4, "it drew again although the batch was full"
    assert set(rollouts.policy_version) == {0}


def test_when_the_draws_run_out_the_round_trains_on_what_there_is(run):
    job = run(rounds=1, algorithm={"name": "dapo", "group_size": 2, "max_draws": 1}, training={"prompts_per_round": 8})
    (metrics,) = rounds_table(job, "metrics").itertuples()
    assert 0 < metrics.groups_in_batch < metrics.groups == 8
    assert metrics.updates > 0


@pytest.mark.parametrize(("algorithm", "draws"), [("grpo", 1), ("dapo", 10)])
@pytest.mark.parametrize(
    ("verifier", "reason", "words"),
    [
        (lambda task, text: wrong("", text), "too_hard", "the tasks are too hard"),
        (lambda task, text: right("", text), "too_easy", "the tasks are too easy"),
        (lambda task, text: 1 / 0, "verifier_errors", "the verifier failed"),
    ],
    ids=["always fails", "always passes", "always raises"],
)
def test_a_run_without_signal_stops_and_says_why(run, use_verifier, algorithm, draws, verifier, reason, words):
    use_verifier(verifier)
    job = run(
        rounds=50, algorithm={"name": algorithm}, training={"prompts_per_round": 1}, sampler={"max_new_tokens": 2}
    )
    summary = summary_of(job.folder)
    assert (summary["status"], summary["stop_reason"], summary["rounds"]) == ("completed", reason, 3)
    assert len(rounds_table(job, "rollouts")) == 3 * draws * 4
    assert list(job.folder.checkpoints.iterdir())
    assert adapter_bytes(job)
    write_report(job.folder)
    assert words in summary["message"]
    assert words in job.folder.report.read_text()


def test_a_round_that_is_all_masked_is_reported(run, caplog):
    with caplog.at_level(logging.WARNING, "verigrad"):
        job = run(rounds=1, algorithm={"overlong_filtering": True}, sampler={"min_new_tokens": 6})
    (metrics,) = rounds_table(job, "metrics").itertuples()
    assert (metrics.updates, metrics.masked_samples) == (0, 16)
    assert "Round 1 made no update: 16 answers were masked" in caplog.text


def test_verifier_errors_are_counted_and_stay_in_the_denominator(run, use_verifier):
    use_verifier(lambda task, text: 1 / 0 if task["category"] == "movement" else has_an_e(task, text))
    job = run(rounds=1)
    assert rounds_table(job, "metrics").verifier_errors.tolist() == [4]
    final = summary_of(job.folder)["final"]
    assert (final["n"], final["verifier_errors"]) == (8, 2 * 3)


def test_a_bfloat16_base_is_bit_identical_after_training(run):
    runtime = run(model={"dtype": "bfloat16"}, ema={"enabled": True}).runtime
    assert runtime.learner.version > 0
    assert {value.dtype for value in runtime.learner.average.values()} == {torch.float32}
    torch.testing.assert_close(
        runtime.learner.policy.model.unload().state_dict(), make_model().bfloat16().state_dict(), rtol=0, atol=0
    )


def test_a_plateau_stops_the_run(run):
    plateau = {"window": 3, "threshold": 0.05, "min_rounds": 4}
    job = run(stages=with_validation_scores([1, 5, 5, 5, 5, 5]), rounds=9, evaluation={"every": 1}, plateau=plateau)
    summary = summary_of(job.folder)
    assert (summary["stop_reason"], summary["rounds"]) == ("plateau", 4)


def test_the_best_checkpoint_is_kept_and_the_report_shows_best_and_last(run):
    settings = {"stages": with_validation_scores([1, 3, 7, 2]), "evaluation": {"every": 1}}
    job = run(**settings)
    stopped_at_its_peak = run("short", rounds=2, **settings)
    assert adapter_bytes(job, "best") == adapter_bytes(stopped_at_its_peak) != adapter_bytes(job)
    summary = summary_of(job.folder)
    assert (summary["best"]["round"], summary["final"]["round"]) == (2, 3)
    assert summary["best"]["avg_at_k"] == summary_of(stopped_at_its_peak.folder)["final"]["avg_at_k"]
    write_report(job.folder)
    assert "<th>After</th><th>Best (round 2)</th>" in job.folder.report.read_text()

    shutil.rmtree(job.folder.work)
    shutil.rmtree(job.folder.adapters["best"])
    assert adapter_bytes(run(**settings), "best") == adapter_bytes(stopped_at_its_peak), "it was not rebuilt"


def test_the_averaged_policy_is_evaluated_and_exported(run):
    job = run(ema={"enabled": True, "tau": 0.5})
    assert summary_of(job.folder)["ema"]["n"] == 8
    assert adapter_bytes(job, "ema") != adapter_bytes(job)
    at_once = run("at once", ema={"enabled": True, "tau": 1})
    assert adapter_bytes(at_once, "ema") == adapter_bytes(at_once) == adapter_bytes(job)


def test_a_table_that_fails_its_schema_stops_the_run_and_loses_nothing(run, tmp_path):
    def faulty_roll_out(runtime, tasks):
        rollouts = PLAIN.roll_out(runtime, tasks)
        rows = rollouts.to_pylist()
        if rows[5]["round"] == 3:
            rows[5]["sampler_logprobs"][0] = math.nan
        return pa.Table.from_pylist(rows, rollouts.schema)

    settings = {"rounds": 4, "ema": {"enabled": True}}
    with pytest.raises(TableError, match=r"rollouts/0000003\.parquet.*row 5: sampler_logprobs must be finite"):
        run(stages=replace(TEXT_STAGES, roll_out=faulty_roll_out), **settings)
    stopped = summary_of(RunFolder(tmp_path / "run"))
    assert (stopped["status"], stopped["rounds"]) == ("failed", 2)

    rolled_out = []
    counting = counting_rollouts(rolled_out)
    resumed, unbroken = run(stages=counting, **settings), run("unbroken", **settings)
    assert len(rolled_out) == 2
    for name in ("final", "best", "ema"):
        assert adapter_bytes(resumed, name) == adapter_bytes(unbroken, name)
    pd.testing.assert_frame_equal(rounds_table(resumed, "batch"), rounds_table(unbroken, "batch"))


def test_a_stored_table_that_was_damaged_is_named_and_the_run_is_left_alone(run):
    job = run()
    path, before = job.folder.round_table("verdicts", 2), (adapter_bytes(job), summary_of(job.folder))
    pq.write_table(pq.read_table(path).drop_columns(["reward"]), path)
    with pytest.raises(TableError, match=r"verdicts/0000002\.parquet.*reward"):
        run()
    assert (adapter_bytes(job), summary_of(job.folder)) == before


def test_a_finished_run_is_not_done_again(run):
    first = summary_of(run().folder)
    again = run()
    assert "runtime" not in vars(again), "the model was loaded"
    assert summary_of(again.folder) == first


def test_a_run_with_other_settings_is_never_overwritten(run):
    job = run()
    before = adapter_bytes(job), job.folder.config.read_bytes()
    with pytest.raises(InputError, match=r"training\.learning_rate was 0\.01, is 0\.5"):
        run(training={"learning_rate": 0.5})
    assert (adapter_bytes(job), job.folder.config.read_bytes()) == before


def test_a_larger_holdout_rescores_without_training_again(run):
    run()
    job = run(stages=replace(TEXT_STAGES, train=None), evaluation={"size": 12})
    assert [summary_of(job.folder)[name]["n"] for name in ("baseline", "final", "best")] == [12] * 3


def test_a_mistake_found_at_loading_can_be_mended_in_the_same_folder(run):
    with pytest.raises(InputError, match=r"lora\.targets"):
        run(lora={"targets": ["nothing"]})
    assert summary_of(run().folder)["status"] == "completed"


def test_a_folder_of_other_files_is_not_used(run, tmp_path):
    (tmp_path / "run" / "adapter").mkdir(parents=True)
    (tmp_path / "run" / "adapter" / "adapter_config.json").write_text("{}")
    with pytest.raises(InputError, match="is not a run folder"):
        run()
    with pytest.raises(InputError, match="is not a run folder"), RunFolder(tmp_path / "run").locked():
        pass


def test_the_results_decide_whose_folder_it_is_whatever_plan_lies_beside_them(run, model_folder):
    folder = run().folder
    make_job(model_folder, folder.path, seed=1).plan.write(folder)
    with pytest.raises(InputError, match="other settings"):
        run(seed=1)
    assert "runtime" not in vars(run()), "the model was loaded"
    folder.plan("train").unlink()
    folder.training.unlink()
    with pytest.raises(InputError, match="other settings"):
        run(seed=1)


def test_a_failed_rescoring_does_not_leave_the_old_scores_standing(run):
    folder = run().folder
    with pytest.raises(ZeroDivisionError):
        run(stages=replace(TEXT_STAGES, evaluate=lambda *_: 1 / 0), evaluation={"size": 12})
    assert [summary_of(folder)[key] for key in ("status", "rounds", "final")] == ["failed", 3, None]


def test_a_deleted_adapter_is_written_again_from_the_checkpoint(run):
    job = run(ema={"enabled": True})
    before = adapter_bytes(job, "ema")
    shutil.rmtree(job.folder.adapters["ema"])
    assert adapter_bytes(run(stages=replace(TEXT_STAGES, train=None), ema={"enabled": True}), "ema") == before


def test_a_prompt_that_does_not_fit_the_model_is_refused(run):
    with pytest.raises(InputError, match="do not fit the model's 2048"):
        run(sampler={"max_new_tokens": 2040})


def test_one_run_at_a_time_uses_a_folder(tmp_path):
    with RunFolder(tmp_path).locked(), pytest.raises(InputError, match="another run"), RunFolder(tmp_path).locked():
        pass
