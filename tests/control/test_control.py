"""Control pipelines, stage by stage and through the loop."""

import dataclasses
import shutil

import numpy as np
import pandas
import pytest
import torch
from environments import FILE, control_config, run_control
from tiny import Killed, files_of

from verigrad.control.networks import Moments
from verigrad.control.runtime import ControlRuntime
from verigrad.control.simulation import episode_seed
from verigrad.control.stages import CONTROL_STAGES, draw_episodes
from verigrad.control.stages import CONTROL_STAGES as STAGES
from verigrad.store.files import TableError, read_json
from verigrad.store.schemas import check_table
from verigrad.store.tables import as_array, make_table
from verigrad.util.errors import InputError

RAMP = {"algorithm": {"robustness": {"epsilon": {"start": 0, "end": 0.2}}}, "training": {"decay_fraction": 0.5}}


def collect(runtime, number=1):
    tasks = STAGES.generate_tasks(runtime, number, 0)
    rollouts = STAGES.roll_out(runtime, tasks)
    verdicts = STAGES.verify(runtime, tasks, rollouts)
    return rollouts, verdicts, STAGES.filter_groups(runtime, tasks, rollouts, verdicts)


def table_of(job, name):
    return pandas.read_parquet(job.folder.rounds / name)


def killed_after(rounds):
    def train(runtime, number, batch):
        if number > rounds:
            raise Killed
        return STAGES.train(runtime, number, batch)

    return dataclasses.replace(STAGES, train=train)


@pytest.mark.parametrize(("terminates", "target"), [(False, 10), (True, 1)])
def test_an_episode_that_ends_on_the_clock_is_worth_its_final_observation(terminates, target):
    environment = {"name": f"{FILE}:Clock", "options": {"terminates": terminates}, "max_episode_steps": 1}
    config = control_config(environment=environment | {"normalize_rewards": False}, algorithm={"gamma": 0.9})
    runtime = ControlRuntime(config, CONTROL_STAGES)
    # The observation after a reset is worth nothing, and the one before it 10.
    runtime.learner.policy.value = lambda states: 10 * states[:, 0]
    assert as_array(collect(runtime)[2], "target") == pytest.approx(target)


def test_an_episode_goes_on_into_the_next_round_and_is_valued_at_the_cut():
    environment = {"name": f"{FILE}:Clock", "options": {"terminates": False}, "max_episode_steps": 10}
    runtime = ControlRuntime(control_config(environment=environment | {"normalize_rewards": False}), CONTROL_STAGES)
    runtime.learner.policy.value = lambda states: states[:, 0]
    (_, none, batch), (rollouts, verdicts, _) = collect(runtime, 1), collect(runtime, 2)
    assert not len(none)
    assert as_array(batch, "target")[7] == pytest.approx(1 + 0.99 * 8)
    assert as_array(rollouts, "observation")[:8, 0].tolist() == [8, 9, 0, 1, 2, 3, 4, 5]
    assert verdicts.select(["episode", "reward", "length", "terminated"]).to_pylist() == 3 * [
        {"episode": 0, "reward": 10, "length": 10, "terminated": False}
    ]


def test_running_moments_equal_those_of_all_the_values():
    values, moments = torch.randn(100, 3, generator=torch.Generator().manual_seed(0)).double() * 5 + 1000, Moments(3)
    for part in values.split([1, 9, 60, 30]):
        moments.add(part)
    torch.testing.assert_close((moments.variance, moments.mean), torch.var_mean(values, 0, correction=0))


def test_rewards_are_scaled_by_the_spread_of_returns_and_observations_by_that_of_earlier_rounds():
    runtime = ControlRuntime(
        control_config(sampler={"n_steps": 200}, algorithm={"gamma": 0, "name": "ppo"}), CONTROL_STAGES
    )
    rollouts, _, batch = collect(runtime)
    rewards = as_array(rollouts, "reward")
    assert as_array(batch, "target") == pytest.approx(rewards / rewards.std(), abs=1e-5)
    STAGES.train(runtime, 1, batch)
    states = runtime.learner.policy.normalise(as_array(rollouts, "observation"))
    torch.testing.assert_close(torch.std_mean(states, 0, correction=0), (torch.ones(2), torch.zeros(2)))

    before = runtime.learner.policy.weights()
    STAGES.evaluate(runtime, 1, draw_episodes(runtime.config, "validation"), "current", 0)
    torch.testing.assert_close(runtime.learner.policy.weights(), before, atol=0, rtol=0)


@pytest.mark.parametrize("actions", ["box", "multi"])
def test_actions_are_drawn_from_the_distribution_that_the_trainer_scores(actions):
    policy = ControlRuntime(
        control_config(environment={"options": {"actions": actions}}), CONTROL_STAGES
    ).learner.policy
    with torch.no_grad():
        policy.model.actor[-1].bias.copy_(torch.linspace(-1, 1, len(policy.model.actor[-1].bias)))
        getattr(policy.model, "log_std", torch.zeros(1)).fill_(-1)
        states = torch.zeros(20_000, 2)
        drawn, distribution = policy.act(states, policy.draw_noise(len(states), 0)), policy.distribution(states)
    assert -distribution.log_prob(drawn).mean().item() == pytest.approx(distribution.entropy()[0].item(), abs=0.03)


@pytest.mark.parametrize("actions", ["box", "discrete", "multi", "binary"])
@pytest.mark.parametrize("normalises", [True, False])
def test_the_actor_in_numpy_draws_what_the_one_in_torch_does(actions, normalises):
    environment = {"options": {"actions": actions}, "normalize_observations": normalises}
    policy, generator = (
        ControlRuntime(control_config(environment=environment), CONTROL_STAGES).learner.policy,
        torch.Generator(),
    )
    with torch.no_grad():
        for weights in policy.parameters.values():
            weights += 0.3 * torch.randn(weights.shape, generator=generator)
        observations, noise = 5 * torch.randn(200, 2, generator=generator), policy.draw_noise(200, 0)
        # Narrow, so that some observations are clipped.
        policy.model.observations.add(observations / 10 + 1)
        expected = policy.act(policy.normalise(observations), noise)
    found = torch.from_numpy(policy.as_numpy()(observations.numpy(), noise.numpy()))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("actions", ["box", "discrete", "multi", "binary"])
def test_it_learns_in_every_kind_of_action_space(actions):
    changes = {"environment": {"options": {"actions": actions, "ends": 0}}, "algorithm": {"gamma": 0.5}}
    runtime = ControlRuntime(
        control_config(**changes, sampler={"n_steps": 100}, training={"epochs": 8}), CONTROL_STAGES
    )
    for number in range(1, 7):
        update = STAGES.train(runtime, number, collect(runtime, number)[2]).to_pylist()[0]
        assert update["logprob_gap"] < 1e-5
    episodes = STAGES.evaluate(runtime, 6, draw_episodes(runtime.config, "holdout"), "final", 0).to_pandas()
    # Of 20 at most, and 0 by chance.
    assert episodes[episodes.attack == "clean"].reward.mean() > 12


def test_training_under_attack_makes_the_policy_steadier():
    def divergence(coefficient):
        rule = {"gamma": 0.5, "robustness": {"epsilon": 0.5, "robust_kl_coef": coefficient}}
        runtime = ControlRuntime(
            control_config(algorithm=rule, sampler={"n_steps": 100}, training={"epochs": 8}), CONTROL_STAGES
        )
        updates = [STAGES.train(runtime, number, collect(runtime, number)[2]) for number in range(1, 6)]
        return updates[-1]["sa_ppo/kl_divergence"][0].as_py()

    assert divergence(3) < divergence(0) / 3


def test_an_empty_batch_changes_nothing():
    runtime = ControlRuntime(control_config(), CONTROL_STAGES)
    update = check_table("update", STAGES.train(runtime, 1, make_table("batch", [], "control")), "test")
    assert update["updates"].to_pylist() == [0]
    torch.testing.assert_close(runtime.learner.policy.weights(), runtime.learner.policy.initial_weights, atol=0, rtol=0)


def test_no_two_splits_share_a_seed():
    assert [{episode_seed(split, 0, i) % 4 for i in range(50)} for split in ("train", "validation", "holdout")] == [
        {0},
        {1},
        {2},
    ]


def test_a_table_with_a_value_that_is_not_finite_is_refused():
    rows = collect(ControlRuntime(control_config(), CONTROL_STAGES))[2].to_pylist()
    for column, value in [("observation", [0, np.nan]), ("advantage", np.inf), ("advantage", None)]:
        with pytest.raises(TableError, match=column):
            check_table("batch", make_table("batch", [rows[0] | {column: value}], "control"), "test")


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return run_control(tmp_path_factory.mktemp("control") / "run", **RAMP)


def test_a_run_stores_its_metrics_and_its_returns_under_each_attack(unbroken):
    metrics, summary = table_of(unbroken, "metrics"), read_json(unbroken.folder.summary)
    assert metrics["sa_ppo/current_epsilon"].tolist() == pytest.approx([0.05, 0.1, 0.15, 0.2])
    assert set(metrics["sa_ppo/kl_method"]) == {"analytic"}
    assert set(metrics["sa_ppo/adversarial_ratio"]) == {0.5}
    assert metrics["sa_ppo/robust_kl_penalty"].tolist() == pytest.approx(0.1 * metrics["sa_ppo/kl_divergence"])
    assert (metrics["sa_ppo/kl_divergence"][1:] > 0).all()
    assert metrics.budget_used.tolist() == [24, 48, 72, 96]

    episodes = pandas.read_parquet(unbroken.folder.trained).query("policy == 'final'")
    means = episodes.groupby("attack").reward.mean()
    assert summary["final"]["returns"] == pytest.approx(means.to_dict())
    assert list(summary["final"]["returns"]) == ["clean", "random", "critic", "mad"]
    assert summary["final"]["worst_return"] == pytest.approx(means.drop("clean").min())
    validated = metrics.dropna(subset="eval/robustness")
    assert (
        validated["eval/robustness"].tolist()
        == (validated.validation_worst_return / validated.validation_return).tolist()
    )


@pytest.mark.parametrize(("rounds", "keeps_checkpoints"), [(1, True), (3, True), (3, False)])
def test_a_run_that_is_killed_in_mid_episode_resumes_to_the_same_bytes(unbroken, tmp_path, rounds, keeps_checkpoints):
    last = table_of(unbroken, "rollouts").query(f"round == {rounds} and sample == 7")
    # Some episode is under way, and after the first round it began in an earlier one.
    assert (~last.terminated & ~last.truncated & (last.length > 8 * (rounds > 1))).any()
    with pytest.raises(Killed):
        run_control(tmp_path, killed_after(rounds), **RAMP)
    if not keeps_checkpoints:
        shutil.rmtree(tmp_path / ".work" / "checkpoints")
    run_control(tmp_path, **RAMP)
    assert files_of(tmp_path) == files_of(unbroken.folder.path)


def test_mujoco_resumes_to_the_same_bytes(tmp_path):
    hopper = {"rounds": 2, "environment": {"name": "Hopper-v5"}, "evaluation": {"epsilon": 0}}
    run_control(tmp_path / "unbroken", **hopper)
    with pytest.raises(Killed):
        run_control(tmp_path / "resumed", killed_after(1), **hopper)
    run_control(tmp_path / "resumed", **hopper)
    assert files_of(tmp_path / "resumed") == files_of(tmp_path / "unbroken")


def test_an_environment_that_does_not_repeat_itself_resumes_with_a_warning(tmp_path, caplog):
    unseeded = {"environment": {"options": {"fault": "unseeded", "ends": 0}}}
    run_control(tmp_path, rounds=1, **unseeded)
    job = run_control(tmp_path, rounds=2, **unseeded)
    assert "3 episodes begin anew, and this resume is not exact" in caplog.text
    assert set(table_of(job, "rollouts").query("round == 2").episode) == {1}


def test_a_run_stops_on_a_plateau_of_its_return_or_at_its_budget(tmp_path):
    clock = {"name": f"{FILE}:Clock", "options": {"terminates": False}, "max_episode_steps": 3}
    plateau = {"enabled": True, "window": 2, "min_rounds": 0}
    for name, changes in {"plateau": {"plateau": plateau}, "samples": {"max_samples": 70}}.items():
        summary = read_json(run_control(tmp_path / name, environment=clock, **changes).folder.summary)
        assert (summary["stop_reason"], summary["rounds"]) == (name, 2)
        assert summary["diagnosis"][0]["kind"] == "no_gain"


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("nan", "not finite, at step 1"),
        ("huge", r"reward 1e\+308, at step 1. A reward may be at most"),
        ("raise", r"environments.py:\d+: ValueError: the motor"),
    ],
)
def test_a_fault_in_the_environment_is_named(tmp_path, fault, message):
    with pytest.raises(InputError, match=message):
        run_control(tmp_path, environment={"options": {"fault": fault}})
