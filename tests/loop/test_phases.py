"""Phases, training without an adapter, and exact resume for every algorithm."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
import transformers
from tiny import LEARNING, Killed, counting_rollouts, files_of, make_job

from verigrad.experiments.export import export_merged
from verigrad.experiments.plans import find_adapter
from verigrad.experiments.stage_replay import Replay, differences
from verigrad.problems.verifiers.verdict import wrong
from verigrad.store.parquet import read_whole_table
from verigrad.text.stages import TEXT_STAGES
from verigrad.util.errors import InputError

SMALL = {"tasks": {"levels": [1, 2]}, "evaluation": {"size": 2, "validation_size": 2, "k": 1, "every": 9}}
PHASES = {
    "cold": {"rounds": 1, "algorithm": {"name": "sft"}},
    "critic": {"rounds": 2, "algorithm": {"name": "ppo"}, "tasks": {"families": "movement", "levels": 2}},
    "accepted": {"rounds": 1, "algorithm": {"name": "sft", "data": "rollouts"}},
    "teacher": {"rounds": 2, "algorithm": {"name": "sdpo", "weight": 0.5}, "training": {"decay_fraction": 1}},
}
KINDS = {
    **{name: {"rounds": 2, "algorithm": {"name": name}} for name in ("dapo", "sdpo", "ppo", "dpo", "sft")},
    "no adapter": {"rounds": 2, "lora": {"enabled": False}, "phases": {"a": PHASES["cold"], "b": {}}},
    "phases": {"phases": PHASES},
}


def metrics_of(job):
    return read_whole_table(job.folder, "metrics").to_pylist()


@pytest.mark.parametrize("kind", KINDS)
def test_every_algorithm_killed_after_each_round_ends_as_an_unbroken_run(run, kind):
    settings = SMALL | {"training": {"epochs": 2}} | KINDS[kind]
    unbroken, rolled_out = run("unbroken", **settings), []
    assert all(row["updates"] for row in metrics_of(unbroken))
    for done in range(1, unbroken.plan.config.total_rounds):
        with pytest.raises(Killed):
            run(stages=counting_rollouts(rolled_out, kill_after=done), **settings)
    resumed = run(stages=counting_rollouts(rolled_out), **settings)
    assert files_of(resumed.folder.path) == files_of(unbroken.folder.path)
    assert rolled_out == [row["round"] for row in metrics_of(unbroken) for _ in range(row["groups"] // 4)]


def test_phases_are_rebuilt_without_checkpoints_and_any_stage_of_them_replays(run):
    job = run(phases=PHASES, **SMALL)
    expected = files_of(job.folder.path)
    assert [row["phase"] for row in metrics_of(job)] == ["cold", "critic", "critic", "accepted", "teacher", "teacher"]
    for number, stage in [(2, "generate"), (3, "train"), (4, "generate"), (4, "train"), (5, "filter"), (5, "ema")]:
        assert not list(differences(*getattr(Replay(job.folder, number, job.plan, job.plan.kind.stages), stage)()))
    shutil.rmtree(job.folder.checkpoints)
    job.folder.training.unlink()
    assert files_of(run(phases=PHASES, **SMALL).folder.path) == expected

    tasks = read_whole_table(job.folder, "tasks").to_pylist()
    assert {(task["source"], task["difficulty"]) for task in tasks if task["round"] in (2, 3)} == {("movement", 2)}
    assert len({task["source"] for task in tasks if task["round"] == 5}) == 4


def test_a_phase_starts_from_the_last_ones_weights_with_all_else_anew(run):
    seen = []

    def train(runtime, number, batch):
        seen.append(
            (
                runtime.learner.policy.weights(),
                runtime.learner.reference,
                runtime.learner.average,
                len(runtime.learner.optimizer.checkpoint()["step"]),
            )
        )
        return TEXT_STAGES.train(runtime, number, batch)

    phases = {"first": {"rounds": 2}, "second": {"rounds": 1, "algorithm": {"name": "sdpo", "weight": 0.5}}}
    settings = SMALL | {"training": {"minibatches": 1}}
    metrics = metrics_of(run(stages=replace(TEXT_STAGES, train=train), phases=phases, **settings))
    weights, reference, teacher, moments = seen[2]
    expected = run("alone", rounds=2, **settings).runtime.learner.policy.weights()
    torch.testing.assert_close([weights, reference, teacher], [expected] * 3, atol=0, rtol=0)
    assert (moments, metrics[2]["kl"], metrics[2]["learning_rate"]) == (0, 0, metrics[0]["learning_rate"])


def test_a_phase_without_signal_or_accepted_answers_gives_way_to_the_next(run, use_verifier):
    use_verifier(lambda task, completion: wrong("", completion))
    job = run(phases={"stuck": {"rounds": 9}, "accepted": PHASES["accepted"], "taught": PHASES["cold"]}, **SMALL)
    summary = json.loads(job.folder.summary.read_text())
    assert [(each["rounds"], each["stop_reason"]) for each in summary["phases"]] == [
        (3, "too_hard"),
        (0, "nothing_accepted"),
        (1, "rounds"),
    ]


def test_phases_in_another_order_are_another_run(model_folder, tmp_path):
    phases = {"a": {"rounds": 1}, "b": {"rounds": 2}}
    jobs = (make_job(model_folder, tmp_path, phases=order) for order in (phases, dict(reversed(phases.items()))))
    assert len({job.plan.key("train") for job in jobs}) == 2


def test_without_an_adapter_every_weight_moves_and_transformers_loads_the_result(run, model_folder, tmp_path):
    job = run(lora={"enabled": False}, rounds=2, **SMALL)
    export_merged(find_adapter(job.folder.path), tmp_path / "exported")
    base, trained, exported = (
        transformers.AutoModelForCausalLM.from_pretrained(path).state_dict()
        for path in (model_folder, job.folder.adapters["final"], tmp_path / "exported")
    )
    assert not any(torch.equal(base[name], trained[name]) for name in base)
    torch.testing.assert_close(
        [dict(trained), dict(exported)], [job.runtime.learner.policy.weights()] * 2, atol=0, rtol=0
    )
    with pytest.raises(InputError, match=r"holds a whole model\. Give it as model\.name"):
        run("adapted", lora={"start": str(job.folder.adapters["final"])})


@pytest.mark.parametrize("name", ["ppo", "dpo"])
def test_a_random_model_learns_a_reward_that_is_within_its_reach(run, name):
    job = run(**LEARNING | {"algorithm": {"name": name, "group_size": 16}, "evaluation": {"size": 40, "every": 4}})
    assert json.loads(job.folder.summary.read_text())["gain"]["interval"][0] > 0.2
