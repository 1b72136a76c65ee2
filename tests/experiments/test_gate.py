"""The gate's rules, and its error rates in simulated lines."""

import numpy as np
import pytest
from promotion_rates import false_promotions, fixed_file, harmed_lines, promoted_gain, refusals
from scipy.stats import binomtest

from verigrad.experiments.continual.gate import against_records, decide, next_holders, next_start
from verigrad.text.evaluation.scores import Tally, clear_losses, sign_test

BETTER = Tally(300, 150, won=100, lost=20)


@pytest.mark.parametrize(("more", "fewer"), [(0, 0), (6, 0), (12, 5), (3, 9), (2600, 2400)])
def test_the_sign_test_is_scipys(more, fewer):
    expected = binomtest(more, more + fewer, alternative="greater").pvalue if more + fewer else 1
    assert sign_test(more, fewer) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("group", "outcome"),
    [
        (Tally(69, 69, won=0, lost=69), "refused"),
        (Tally(50, 40, won=4, lost=11), "refused"),
        (Tally(1000, 900, won=2, lost=30), "refused"),
        (Tally(1000, 900, won=20, lost=30), "promoted"),
        (Tally(50, 40, won=4, lost=6), "promoted"),
        (Tally(13, 9, won=0, lost=3), "promoted"),
        (Tally(4, 4, won=0, lost=4), "refused"),
        (Tally(2, 2, won=0, lost=2), "promoted"),
    ],
)
def test_a_gain_overall_does_not_pay_for_a_loss_on_a_group(group, outcome):
    assert decide(BETTER, {"all": BETTER, "one": group}, 0.05) == (outcome, ["one"] * (outcome == "refused"))


def test_after_two_refusals_on_a_group_a_candidate_may_not_be_behind_there():
    behind, level = {"one": Tally(50, 40, won=4, lost=5)}, {"one": Tally(50, 40, won=5, lost=5)}
    assert decide(BETTER, behind, 0.05, ["one", "other"]).outcome == "promoted"
    assert decide(BETTER, behind, 0.05, ["one", "one"]).outcome == "undecided"
    assert decide(BETTER, level, 0.05, ["one", "one"]).outcome == "promoted"


def test_a_record_stands_until_it_is_matched_and_bars_only_a_further_loss():
    down, up = Tally(50, 40, won=0, lost=2), Tally(50, 40, won=2, lost=0)
    changes, records = {"a": down, "b": up, "c": down, "d": up}, {"b": down, "c": down, "d": up}
    assert against_records(changes, records) == {"c, against its record": down}
    assert next_holders(changes, records, {"b": 0, "c": 1, "d": 1}, incumbent=3) == {"a": 3, "b": 0, "c": 1}


def test_a_loss_is_less_clear_among_many_groups_but_tiny_groups_do_not_hide_it():
    fallen = {"fallen": Tally(50, 40, won=0, lost=7)}
    assert not clear_losses(fallen | dict.fromkeys(range(20), Tally(50, 25, won=5, lost=5)))
    assert clear_losses(fallen | dict.fromkeys(range(1000), Tally(2, 1, won=1, lost=1))) == ["fallen"]


def test_one_refusal_drops_a_night_and_two_drop_all_since_the_incumbent():
    assert next_start("undecided", 9, 8, 3, was_refused=True) == 9
    assert next_start("refused", 9, 8, 3, was_refused=False) == 8
    assert next_start("refused", 9, 8, 3, was_refused=True) == 3


@pytest.mark.parametrize(("likeness", "growth"), [(0.9, 6), (0.0, 6), (0.9, 0)])
def test_a_candidate_that_is_no_better_is_seldom_promoted_however_often_the_tasks_are_reused(likeness, growth):
    promoted = false_promotions(25, 150, likeness, growth=growth)
    assert 0 < np.nanmean(promoted[:, :100]) <= 0.05
    assert np.nanmean(promoted[:, 100:]) <= 0.05


def test_choosing_a_checkpoint_on_the_test_tasks_would_break_that_rate():
    assert np.nanmean(false_promotions(100, 10, 0.5, tries=10)) > 0.05


@pytest.mark.parametrize("likeness", [0.98, 0.5, 0.0])
def test_a_loss_of_20_points_on_50_tasks_is_refused_four_times_in_five(likeness):
    assert refusals(2000, likeness, categories=2, loss=0.2) >= 0.8


def test_gains_too_small_to_see_add_up_until_they_are_promoted():
    assert promoted_gain(30, 0.9) > 0.1
    assert promoted_gain(30, 0.9, goes_on=False) < 0.02


def test_many_small_categories_do_not_hold_a_line_up():
    assert promoted_gain(10, 0.9, **fixed_file(30, 20)) > 0.1


@pytest.mark.parametrize(("sudden", "most"), [(True, 0.2), (False, 0.15)])
def test_a_loss_seldom_gets_through_by_trying_every_night_or_by_creeping(sudden, most):
    assert harmed_lines(60, 0.9, sudden=sudden) <= most
