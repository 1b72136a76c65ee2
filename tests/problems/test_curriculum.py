from collections import Counter

from tiny import adapter_bytes

from verigrad.experiments.stage_replay import Replay, differences
from verigrad.problems.task_source import CurriculumState
from verigrad.store.parquet import read_whole_table

RISING = {
    "tasks": {"families": ["syllogism"], "levels": [1, 2, 3]},
    "curriculum": {"enabled": True},
    "algorithm": {"group_size": 16},
    "sampler": {"max_new_tokens": 2},
    "training": {"learning_rate": 0.03, "warmup_updates": 0, "max_rounds_without_signal": 99},
    "evaluation": {"validation_size": 18},
}


def answers(source, **marks):
    rows = ((int(level[1:]), mark) for level, text in marks.items() for mark in text)
    return [
        {"source": source, "difficulty": level, "correct": mark == "+", "reward": None if mark == "?" else 1}
        for level, mark in rows
    ]


def test_each_source_rises_past_the_levels_that_it_has_mastered_and_never_falls():
    ladder = CurriculumState([4, 1, 2, 3], mastery=0.75, easier_share=0)
    first = answers("a", l1="++++++-?", l2="++++", l3="++--", l4="++++") + answers("b", l1="+--", l2="+++")
    assert ladder.observe(first) == {"a": 3}
    assert ladder.observe(answers("a", l1="---", l2="---", l3="+??")) == {}
    assert (ladder.level("a", 0), ladder.level("b", 0)) == (3, 1)
    assert ladder.observe(answers("a", l3="+", l4="+")) == {"a": 4}


def test_a_share_of_tasks_stays_at_the_easier_levels():
    ladder = CurriculumState([1, 2, 3, 4], mastery=0.5, easier_share=0.25)
    ladder.observe(answers("a", l1="+", l2="+"))
    assert Counter(ladder.level("a", turn) for turn in range(80)) == {3: 60, 1: 10, 2: 10}


def test_a_run_climbs_and_resumes_and_replays_the_same_way(run):
    whole = run("whole", rounds=7, **RISING)
    levels = read_whole_table(whole.folder, "metrics")["mean_level"].to_pylist()
    assert levels[0] == 1 < levels[-1]
    for rounds in (1, 3, 7):
        resumed = run("resumed", rounds=rounds, **RISING)
    assert read_whole_table(resumed.folder, "tasks") == read_whole_table(whole.folder, "tasks")
    assert adapter_bytes(resumed) == adapter_bytes(whole)
    assert not list(differences(*Replay(whole.folder, 7, whole.plan, whole.plan.kind.stages).generate()))
