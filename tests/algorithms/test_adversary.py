"""SA-PPO's attack, penalty and schedules."""

import logging
import math

import pytest
import torch
from environments import control_config
from gymnasium import spaces
from torch.distributions import Categorical, MixtureSameFamily, Normal

from verigrad.algorithms.adversary import pgd, robust_kl, uniform_noise
from verigrad.algorithms.robustness import Scheduled, Strength, horizon, value_after
from verigrad.control.learner import Attack, Steps, find_shift, kl_between, minibatch_loss
from verigrad.control.networks import ControlPolicy
from verigrad.control.scores import ATTACKS
from verigrad.control.settings import Adversary, ControlPpo
from verigrad.control.simulation import Actions
from verigrad.control.stages import shift_of

RULE, RADIUS = ControlPpo(), 0.2


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


@pytest.fixture(params=[spaces.Box(-1, 1, (3,)), spaces.MultiDiscrete([2, 4])], ids=["continuous", "discrete"])
def policy(request):
    policy = ControlPolicy(6, [16], Actions(request.param), 0, normalises=True)
    with torch.no_grad():
        policy.model.actor[-1].weight *= 200
    return policy


@pytest.fixture
@torch.no_grad()
def steps(policy):
    states, advantages, targets = (
        torch.randn(shape, generator=seeded(n)) for n, shape in enumerate([(64, 6), (64,), (64,)])
    )
    actions = policy.act(states, policy.draw_noise(64, 0))
    return Steps(
        states, actions, policy.distribution(states).log_prob(actions), policy.value(states), advantages, targets
    )


def attack_with(radius=RADIUS, coefficient=0.5, count=5, **rule):
    return Attack(Adversary(**rule), Strength(radius, coefficient, count), seeded())


def gradient_of(policy, loss):
    return torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(policy.parameters.values()))])


def policy_term(policy, steps, states):
    ratio = (policy.distribution(states).log_prob(steps.actions) - steps.old_logprobs).exp()
    return -torch.minimum(ratio * steps.advantages, ratio.clamp(0.8, 1.2) * steps.advantages).mean()


@pytest.mark.parametrize("name", ["kl", "policy_loss", "critic", "mad"])
def test_an_attack_stays_within_its_radius_beats_noise_and_leaves_the_gradients_alone(policy, steps, name):
    harm = {
        "policy_loss": lambda shift: policy_term(policy, steps, steps.states + shift),
        "critic": lambda shift: -policy.value(steps.states + shift).mean(),
    }.get(name, lambda shift: kl_between(policy, steps.states, steps.states + shift).mean)
    for parameter in policy.parameters.values():
        parameter.grad = torch.full_like(parameter, 7)
    if name in ATTACKS:
        shift = shift_of(name, policy, steps.states, RADIUS, seeded())
    else:
        shift = find_shift(policy, steps, RULE, attack_with(objective=name))

    assert shift.abs().max().item() == pytest.approx(RADIUS)
    assert not shift.requires_grad
    assert all((parameter.grad == 7).all() for parameter in policy.parameters.values())
    # Noise at the corners of the box, where it does most.
    noises = [RADIUS * uniform_noise(shift.shape, 1, seeded(seed)).sign() for seed in range(20)]
    assert harm(shift) - harm(0) > 1.5 * max(harm(noise) - harm(0) for noise in noises) > 0


def test_random_noise_fills_the_box_on_both_sides(policy, steps):
    shift = shift_of("random", policy, steps.states, RADIUS, seeded())
    assert -RADIUS <= shift.min() < -0.95 * RADIUS
    assert 0.95 * RADIUS < shift.max() <= RADIUS


def test_pgd_takes_signed_steps_and_projects():
    shift = pgd(lambda x: (x * torch.tensor([100, -0.01, 1])).sum(), torch.tensor([-0.1, 0.1, 0.09]), 0.1, 3, 0.04)
    assert shift.tolist() == pytest.approx([0.02, -0.02, 0.1])


def test_at_radius_zero_the_kl_is_zero_and_the_gradient_is_ppos(policy, steps):
    plain, attacked = (minibatch_loss(policy, steps, RULE, attack) for attack in (None, attack_with(radius=0)))
    assert attacked.stats["sa_ppo/kl_divergence"] == 0
    torch.testing.assert_close(gradient_of(policy, attacked.total), gradient_of(policy, plain.total))


def test_the_kl_is_from_the_clean_policy_to_the_perturbed_one():
    narrow, wide = Normal(torch.zeros(1), 1), Normal(torch.zeros(1), 2)
    assert robust_kl(narrow, wide).mean.item() == pytest.approx(math.log(2) + 1 / 8 - 1 / 2)
    assert robust_kl(wide, narrow).mean.item() == pytest.approx(-math.log(2) + 2 - 1 / 2)


def test_without_a_closed_form_the_kl_is_estimated_from_the_clean_policys_draws():
    def mixture(mean, deviation):
        """Of two equal parts, so that the answer is known."""
        return MixtureSameFamily(Categorical(torch.ones(500, 2)), Normal(mean.expand(500, 2), deviation))

    mean, before = torch.tensor(1.0, requires_grad=True), torch.get_rng_state()
    estimate = robust_kl(mixture(torch.tensor(0.0), 1), mixture(mean, 2))
    exact = robust_kl(Normal(0.0, 1), Normal(mean, 2))
    assert (estimate.method, exact.method) == ("monte_carlo", "analytic")
    assert estimate.mean.item() == pytest.approx(exact.mean.item(), abs=0.01)
    assert torch.autograd.grad(estimate.mean, mean)[0].item() == pytest.approx(1 / 4, abs=0.01)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("objective", ["kl", "policy_loss"])
def test_the_loss_is_ppos_plus_the_kl_of_the_attacked_share(policy, steps, objective):
    settings = {"objective": objective, "adversarial_ratio": 0.3}
    loss = minibatch_loss(policy, steps, RULE, attack_with(**settings))

    scaled = steps._replace(advantages=(steps.advantages - steps.advantages.mean()) / steps.advantages.std())
    perturbed = steps.states[:19] + find_shift(policy, scaled.take(slice(19)), RULE, attack_with(**settings))
    seen = torch.cat([perturbed, steps.states[19:]]) if objective == "policy_loss" else steps.states
    with torch.no_grad():
        clean = policy.distribution(steps.states[:19])
    kl = torch.distributions.kl_divergence(clean, policy.distribution(perturbed)).mean()
    critics = 0.5 * ((policy.value(steps.states) - steps.targets) ** 2).mean()
    expected = policy_term(policy, scaled, seen) + 0.5 * critics - 0.01 * policy.distribution(seen).entropy().mean()

    torch.testing.assert_close(gradient_of(policy, loss.total), gradient_of(policy, expected + 0.5 * kl))
    assert loss.stats["sa_ppo/adversarial_ratio"] == 19 / 64
    assert loss.stats["sa_ppo/robust_kl_penalty"] == pytest.approx(0.5 * kl.item())
    assert loss.kl_method == "analytic"


@pytest.mark.parametrize("objective", ["kl", "policy_loss"])
@pytest.mark.parametrize(("rows", "ratio"), [(0, 0.5), (1, 0.5), (64, 0)])
def test_a_batch_with_no_row_to_attack_is_harmless(policy, steps, rows, ratio, objective):
    part = steps.take(slice(rows))
    loss = minibatch_loss(policy, part, RULE, attack_with(adversarial_ratio=ratio, objective=objective))
    loss.total.backward()
    assert loss.total.item() == minibatch_loss(policy, part, RULE).total.item()
    assert all(each.grad is None or each.grad.isfinite().all() for each in policy.parameters.values())


def test_the_share_attacked_is_not_lost_to_rounding():
    assert Adversary(adversarial_ratio=0.29).attacked_of(100) == 29


@pytest.mark.parametrize("rounds", [50, 50_000])
@pytest.mark.parametrize("schedule", ["linear", "cosine"])
@pytest.mark.parametrize(("start", "end"), [(0.075, 0.03), (0, 0.075)])
def test_runs_of_any_length_end_on_the_final_radius_and_not_before(rounds, schedule, start, end):
    epsilon = {"schedule": schedule, "start": start, "end": end}
    config = control_config(rounds=rounds, algorithm={"robustness": {"epsilon": epsilon}})
    first, middle, late, last = (
        config.robustness.strength_in(config, n).epsilon for n in (1, rounds // 2, rounds - 1, rounds)
    )
    assert first == pytest.approx(start, abs=0.002)
    assert middle == pytest.approx((start + end) / 2)
    assert late != last == end


def test_each_schedule_follows_its_formula():
    values = {kind: Scheduled(schedule=kind, start=10, end=2) for kind in ("constant", "linear", "cosine")}
    at_a_quarter = {kind: value_after(value, 25, 100) for kind, value in values.items()}
    assert at_a_quarter == pytest.approx({"constant": 10, "linear": 8, "cosine": 2 + 4 * (1 + math.cos(math.pi / 4))})
    ramp = Scheduled(start=0, end=3, over=0.75)
    assert [value_after(ramp, updates, 100) for updates in (0, 25, 75, 500)] == [0, 1, 3, 3]


def test_the_weight_and_the_steps_follow_schedules_over_the_budget_or_a_stated_horizon():
    rule = {"robust_kl_coef": {"start": 0, "end": 1}, "pgd_steps": {"start": 1, "end": 11}}
    on_a_budget = control_config(rounds=1000, max_samples=240, algorithm={"robustness": rule})
    assert on_a_budget.robustness.strength_in(on_a_budget, 5) == (0.075, 0.5, 6)
    stated = control_config(rounds=1000, algorithm={"robustness": rule | {"max_updates": 50}})
    assert stated.robustness.strength_in(stated, 5) == (0.075, 0.1, 2)


@pytest.mark.parametrize(
    ("known", "expected", "warns"),
    [
        ((7, 1000, 500), 7, False),
        ((None, 1050, 500), 10, False),
        ((None, 5, 0), 1, False),
        ((None, None, 750), 15, True),
        ((None, None, 0), 10_000, True),
    ],
)
def test_the_horizon_is_the_first_that_is_known(caplog, known, expected, warns):
    with caplog.at_level(logging.WARNING):
        assert horizon(*known, steps_an_update=100) == expected
    assert bool(caplog.records) == warns
