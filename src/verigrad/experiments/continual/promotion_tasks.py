"""Draw the tasks of a promotion test. They come from the validation share, which nothing trains on."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from verigrad.envs.sources.mix import files_of, task_source
from verigrad.envs.sources.row_reader import for_table
from verigrad.envs.sources.task_file import key_of_task, shuffled
from verigrad.experiments.continual.gate import TASKS_A_CATEGORY
from verigrad.text.settings import TextPipeline
from verigrad.types import Task
from verigrad.util.hashing import derive_seed

# As a multiple of `promotion.size`, so that a file with thousands of categories is not tested for hours.
_MOST_EXTRA = 4


class PromotionTasks(NamedTuple):
    # A fair sample, which says whether the candidate is better.
    sample: list[Task]
    # More of each category that the sample has too few of to show a loss.
    extra: list[Task]
    # By id: 2 if the first test of its category had it, 1 if the incumbent's test did, and otherwise 0.
    ages: dict[str, int]

    @property
    def tasks(self) -> list[Task]:
        return [*self.sample, *self.extra]


def draw_promotion_tasks(
    config: TextPipeline, earlier: Sequence[Task] = (), first: Sequence[Task] = ()
) -> PromotionTasks:
    """Draw a test's tasks. `earlier` are those of the incumbent's test, and `first` of each category's first test."""
    seed = derive_seed(config.training_seed, "promotion")
    size = config.promotion.size
    sample = task_source(config).take("validation", seed, size)
    ages = defaultdict(int, dict.fromkeys(map(key_of_task, earlier), 1) | dict.fromkeys(map(key_of_task, first), 2))
    counts = Counter((task["category"], ages[key_of_task(task)]) for task in sample)
    taken = set(map(key_of_task, sample))

    wanted = []
    for file in files_of(config).values():
        categories = list(file.rows.category_numbers)
        for index in shuffled(file.rows_in("validation"), file.keys, seed, 0).tolist():
            key = int(file.keys[index])
            stratum = categories[file.rows.categories[index]], ages[key]
            if key not in taken and counts[stratum] < TASKS_A_CATEGORY:
                counts[stratum] += 1
                wanted.append((counts[stratum], file, index))
    # The categories with the fewest tasks come first.
    wanted.sort(key=lambda each: each[0])
    extra = [for_table(file.task(index)) | {"source": file.name} for _, file, index in wanted[: _MOST_EXTRA * size]]
    return PromotionTasks(sample, extra, {task["id"]: ages[key_of_task(task)] for task in (*sample, *extra)})
