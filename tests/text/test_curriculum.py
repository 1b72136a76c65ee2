from collections import Counter

import pytest
from tiny import adapter_bytes

from verigrad.config.text_settings import Curriculum
from verigrad.experiments.stage_replay import Replay, differences
from verigrad.problems import FAMILIES
from verigrad.problems.task_source import Lesson, TaskSource
from verigrad.store.parquet import read_whole_table
from verigrad.text.curriculum import PassRates

STEERED = {
    "tasks": {"families": ["syllogism", "movement"], "levels": [1, 2, 3]},
    "algorithm": {"group_size": 4},
    "sampler": {"max_new_tokens": 2},
    "training": {"learning_rate": 0.03, "warmup_updates": 0, "max_rounds_without_signal": 99},
}
REWARDS = {"+": 1, "-": 0, "~": 0.5, "?": None}


def after(groups, weights, levels, times=100, needs_contrast=True, **settings):
    """The pass rates once each (source, level) has had its group so many times. `+` is a right answer."""
    rates = PassRates(Curriculum(**settings), weights, levels, needs_contrast=needs_contrast)
    tasks = [{"group": group, "source": source, "difficulty": level} for group, (source, level) in enumerate(groups)]
    verdicts = [
        {"group": group, "correct": mark == "+", "reward": REWARDS[mark]}
        for group, marks in enumerate(groups.values())
        for mark in marks
    ]
    for _ in range(times):
        rates.observe(tasks, verdicts)
    return rates


def shares(rates):
    return pytest.approx(list(rates.shares().values()), abs=1e-4)


def test_tasks_go_where_groups_have_signal_in_proportion_to_what_is_left_to_learn():
    groups = {("a", 1): "++++", ("a", 2): "+++-", ("a", 3): "+---", ("a", 4): "----"}
    assert shares(after(groups, {"a": 1}, [1, 2, 3, 4], easier_share=0.2)) == [0.05, 0.25, 0.65, 0.05]


def test_partial_credit_is_signal_and_an_unscored_answer_is_no_failure():
    groups = {("a", 1): "+-??", ("a", 2): "~---", ("a", 3): "-???"}
    assert shares(after(groups, {"a": 1}, [1, 2, 3], easier_share=0)) == [1 / 3, 2 / 3, 0]


def test_a_level_whose_groups_only_sometimes_have_signal_keeps_its_full_share():
    rates = after({("a", 1): "+-", ("a", 2): "++"}, {"a": 1}, [1, 2], times=0, easier_share=0)
    for marks in 100 * ([True, True], [False, False], [True, False]):
        tasks = [{"group": level, "source": "a", "difficulty": level} for level in (1, 2)]
        own = {1: [True, False], 2: marks}
        rates.observe(tasks, [{"group": key, "correct": mark, "reward": mark} for key in own for mark in own[key]])
    assert list(rates.shares().values()) == pytest.approx([0.5, 0.5], abs=0.03)


def test_a_mastered_level_keeps_only_its_even_share():
    groups = {("a", 1): "+++-", ("a", 2): "++--"}
    assert shares(after(groups, {"a": 1}, [1, 2], mastery=0.7, easier_share=0.2)) == [0.1, 0.9]


@pytest.mark.parametrize("groups", [{}, {("a", 1): "++", ("b", 1): "++"}, {("a", 1): "+-", ("b", 1): "+-"}])
def test_the_weights_decide_where_the_pass_rates_do_not(groups):
    assert shares(after(groups, {"a": 3, "b": 1}, [1])) == [0.75, 0.25]


def test_a_source_that_takes_no_level_is_judged_as_a_whole():
    groups = {("a", None): "++++", ("b", 1): "+---", ("b", 2): "+---"}
    assert shares(after(groups, {"a": 1, "b": 1}, [1, 2], easier_share=0)) == [0, 0, 0.5, 0.5]


def test_draws_follow_the_shares_a_minibatch_has_one_source_and_files_keep_their_turns():
    names = ["syllogism", "movement"]
    groups = {("syllogism", 1): "++++", ("syllogism", 2): "+++-", ("movement", 1): "+---", ("movement", 2): "++--"}
    rates = after(groups, dict.fromkeys(names, 1), [1, 2], easier_share=0)
    source = TaskSource([FAMILIES[name] for name in names], [1, 2])
    tasks = source.take("train", 0, 240, start=40, steer=rates.steering(4))
    drawn = Counter((task["source"], task["difficulty"]) for task in tasks)
    assert [drawn[lesson] for lesson in groups] == pytest.approx([0, 40, 120, 80], abs=6)
    assert all(len({task["source"] for task in tasks[start : start + 4]}) == 1 for start in range(0, 240, 4))
    assert rates.steering(4)(7, Lesson("rows.csv", 2)) == ("rows.csv", 2)


@pytest.mark.parametrize("minibatch", [1, 2, 6])
def test_every_level_of_every_source_gets_its_share(minibatch):
    steer = after({}, dict.fromkeys("abcd", 1), [1, 2, 3]).steering(minibatch)
    drawn = Counter(steer(position, Lesson("a", 1)) for position in range(2400))
    assert list(drawn.values()) == pytest.approx([200] * 12, abs=15)


def test_an_algorithm_that_learns_from_failures_alone_is_given_the_levels_that_it_always_fails():
    groups = {("a", 1): "++--", ("a", 2): "----"}
    assert shares(after(groups, {"a": 1}, [1, 2], needs_contrast=False, easier_share=0)) == [1 / 3, 2 / 3]


def test_a_run_is_steered_by_its_own_rounds_and_resumes_and_replays_the_same_way(run):
    whole = run("whole", rounds=6, curriculum={"enabled": True}, **STEERED)
    for rounds in (1, 3, 6):
        resumed = run("resumed", rounds=rounds, curriculum={"enabled": True}, **STEERED)
    tasks = read_whole_table(whole.folder, "tasks")
    assert read_whole_table(resumed.folder, "tasks") == tasks
    assert adapter_bytes(resumed) == adapter_bytes(whole)
    assert not list(differences(*Replay(whole.folder, 6, whole.plan, whole.plan.kind.stages).generate()))

    other = run("other", rounds=6, curriculum={"enabled": True, "mastery": 0.01}, **STEERED)
    assert read_whole_table(other.folder, "tasks")["id"] != tasks["id"]
