import itertools

import pytest

from verigrad.problems import FAMILIES
from verigrad.problems.family import LEVELS, Family, Problem, task_id
from verigrad.problems.task_source import TaskSource
from verigrad.problems.verifiers import exact
from verigrad.util.errors import InputError

SPLITS = ("train", "validation", "holdout")
# So few questions that unrelated draws are sure to meet.
TINY = Family("tiny", lambda rng, level: Problem(f"Say {rng.randrange(80)}.", "ok"), exact.verify)


def questions(source, split, seed, count, **options):
    return [task["question"] for task in source.take(split, seed, count, **options)]


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("name", FAMILIES)
def test_splits_share_no_question(name, level):
    source = TaskSource([FAMILIES[name]], [level])
    assert len({question for split in SPLITS for question in questions(source, split, 0, 60)}) == 180


def test_no_seed_or_level_moves_a_question_to_another_split():
    seen = {
        split: {
            question
            for seed, level in itertools.product(range(20), (1, 2))
            for question in questions(TaskSource([TINY], [level]), split, seed, 4)
        }
        for split in SPLITS
    }
    assert sum(map(len, seen.values())) == len(set.union(*seen.values())) > 70


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("name", FAMILIES)
def test_neighbouring_seeds_share_under_a_fifth(name, level):
    source = TaskSource([FAMILIES[name]], [level])
    first, second = (set(questions(source, "train", seed, 200)) for seed in (42, 43))
    assert len(first) == len(second) == 200
    assert len(first & second) < 40


def test_duplicates_are_removed_by_content():
    assert len(set(questions(TaskSource([TINY], [1, 2]), "train", 42, 45))) == 45


def test_reordered_premises_are_the_same_task():
    identity = task_id("All a are b. All b are c. What follows?")
    assert task_id("All b are c. All a are b. What follows?") == identity
    assert task_id("All b are a. All b are c. What follows?") != identity


def test_a_seed_gives_the_same_tasks_again_from_any_position():
    source = TaskSource(list(FAMILIES.values()), LEVELS)
    assert source.take("train", 7, 40)[25:] == source.take("train", 7, 15, start=25)


def test_families_and_levels_take_equal_turns():
    tasks = TaskSource(list(FAMILIES.values()), [1, 3]).take("validation", 0, 16)
    drawn = sorted((task["category"], task["difficulty"]) for task in tasks)
    assert drawn == sorted(2 * list(itertools.product(FAMILIES, [1, 3])))


def test_excluded_tasks_are_left_out():
    source = TaskSource([TINY], [1])
    excluded = {task["id"] for task in source.take("train", 0, 20)}
    assert excluded.isdisjoint(task["id"] for task in source.take("train", 0, 20, exclude=excluded))


# Each family's level with the fewest questions.
@pytest.mark.parametrize(("name", "level"), [("syllogism", 1), ("propositional", 1), ("agreement", 1), ("movement", 2)])
def test_one_level_holds_5000_holdout_tasks(name, level):
    assert len(set(questions(TaskSource([FAMILIES[name]], [level]), "holdout", 0, 5000))) == 5000


def test_a_source_that_runs_dry_says_how_many_it_had():
    source, drawn = TaskSource([TINY], [3]), []
    with pytest.raises(InputError) as error:
        drawn.extend(source.stream("holdout", 0))
    assert drawn
    assert str(error.value) == (
        f"Level 3 of tiny ran out of distinct holdout tasks after {len(drawn)}. "
        "Ask for fewer tasks, or add levels or rows."
    )
