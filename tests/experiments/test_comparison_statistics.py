"""Seeded simulations of comparisons whose truth is known."""

import numpy as np
import pytest
from comparison_power import TASKS, TRIALS, has_a_winner, second_beats_first, share_of_trials, simulate
from scipy.stats import ttest_rel

from verigrad.util.intervals import between_arms, over_untrained


@pytest.mark.parametrize("aptitude", [0, 0.5])
@pytest.mark.parametrize(
    ("seeds", "spreads"),
    [(2, [0.05] * 2), (3, [0] * 2), (3, [0.03] * 2), (3, [0.1] * 2), (3, [0.03] * 6), (3, [0.1] * 6), (5, [0.05] * 3)],
)
def test_equal_arms_get_a_winner_at_most_about_one_time_in_twenty(seeds, spreads, aptitude):
    assert share_of_trials(has_a_winner, [0.6] * len(spreads), seeds, spreads, aptitude=aptitude) <= 0.06


@pytest.mark.parametrize("spreads", [[0.01] * 4 + [0.1], [0.005] * 6 + [0.15]])
def test_one_arm_that_is_far_less_steady_than_the_others_raises_that_to_one_in_ten_at_most(spreads):
    """Three seeds of such an arm may agree by luck, and then nothing in the marks tells it from the others."""
    assert share_of_trials(has_a_winner, [0.6] * len(spreads), 3, spreads, aptitude=0) <= 0.1


@pytest.mark.parametrize(
    ("arms", "seeds", "spread", "least"),
    [(2, 3, 0.01, 0.75), (2, 5, 0.01, 0.95), (2, 5, 0.03, 0.8), (7, 10, 0.03, 0.85)],
)
def test_a_true_gap_of_ten_points_is_found(arms, seeds, spread, least):
    assert (
        share_of_trials(second_beats_first, [0.6, 0.7, *[0.6] * (arms - 2)], seeds, [spread] * arms, trials=200)
        >= least
    )


def test_a_test_over_tasks_alone_would_fail_this_simulation():
    rng = np.random.default_rng(0)
    runs = (simulate(rng, [0.6] * 2, 3, [0.05] * 2) for _ in range(100))
    assert np.mean([ttest_rel(*(each.mean(0) for each in marks.values())).pvalue < 0.05 for marks in runs]) > 0.2


def test_identical_arms_and_a_handful_of_changed_answers_are_no_clear_difference():
    marks = np.zeros((3, TASKS))
    better = marks.copy()
    better[:, :4] = 1
    assert not has_a_winner(between_arms({"a": marks, "b": marks, "c": better}))
    assert not has_a_winner(between_arms({"a": marks, "c": better}))


def test_more_comparisons_widen_each_interval():
    marks = {name: np.tile(np.arange(TASKS) % (index + 2) == 0, (3, 1)) * 1.0 for index, name in enumerate("abcd")}
    alone = between_arms({name: marks[name] for name in "ab"})["b", "a"]
    among = between_arms(marks)["b", "a"]
    assert among.low < alone.low < alone.mean == among.mean == pytest.approx(1 / 3 - 1 / 2)


def test_a_gain_over_the_untrained_model_is_claimed_only_when_it_is_there():
    rng, claimed = np.random.default_rng(0), []
    for _ in range(TRIALS):
        marks = simulate(rng, [0.4, 0.4, 0.4, 0.65], 3, [0, 0.04, 0.04, 0.04])
        untrained = marks.pop("0")[:1]
        gains = over_untrained(marks, dict.fromkeys(marks, untrained))
        claimed.append([bool(gains["1"].direction or gains["2"].direction), gains["3"].direction > 0])
    wrongly, rightly = np.mean(claimed, 0)
    assert wrongly <= 0.06
    assert rightly >= 0.9


def test_arms_that_share_a_seeds_luck_do_not_count_as_more_seeds():
    rng, claimed = np.random.default_rng(0), []
    for _ in range(TRIALS):
        marks = simulate(rng, [0.5] * 6, 3, [0] * 6, aptitude=0, shared_spread=0.15)
        untrained = np.arange(TASKS)[None] % 2
        claimed.append(has_a_winner(over_untrained(marks, dict.fromkeys(marks, untrained))))
    assert np.mean(claimed) <= 0.06
