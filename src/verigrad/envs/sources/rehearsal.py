"""Draw a file's training rows for a generation: the new ones in turn, mixed with rehearsal of the old."""

import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from random import Random

import numpy as np

from verigrad.envs.sources.row_reader import for_table
from verigrad.envs.sources.task_file import TaskFile, key_of_task, shuffled
from verigrad.problems.task_source import Slot, Source
from verigrad.types import SPLITS, Split, Task
from verigrad.util.hashing import derive_seed

# After this many, the new rows are drawn like any others, so that a handful is not learned by heart.
_PASSES = 4


def with_rehearsal(file: TaskFile, new_keys: np.ndarray, share: float, examples: Sequence[Task]) -> Source:
    """`share` of the draws go to old rows. A file that has none is drawn as in any run."""
    rows = np.flatnonzero(file.splits == SPLITS.index("train"))
    rows = rows[~np.isin(file.keys[rows], np.array(list(map(key_of_task, examples)), np.uint64))]
    is_new = np.isin(file.keys[rows], new_keys)
    return file if is_new.all() else _Rehearsal(file, rows[is_new], rows[~is_new], share)


class _Rehearsal:
    def __init__(self, file: TaskFile, new: np.ndarray, old: np.ndarray, share: float) -> None:
        self.name, self._file, self._new, self._new_share = file.name, file, new, 1 - share
        self._old, self._all = _ByCategory(file, old), _ByCategory(file, np.concatenate([old, new]))

    def tasks(self, split: Split, seed: int, slots: Iterator[Slot], exclude: Collection[str]) -> Iterator[Task]:
        assert split == "train"
        first = next(slots).turn
        passes = (shuffled(self._new, self._file.keys, seed, epoch) for epoch in range(_PASSES))
        new = itertools.islice(itertools.chain.from_iterable(passes), self._new_before(first), None)
        for turn in itertools.count(first):
            rng = Random(derive_seed(seed, "rehearsal", self.name, turn))
            if self._new_before(turn) >= _PASSES * len(self._new):
                index = self._all.draw(rng)
            elif self._new_before(turn + 1) > self._new_before(turn):
                index = next(new)
            else:
                index = self._old.draw(rng)
            yield for_table(self._file.task(index))

    def _new_before(self, turn: int) -> int:
        return math.ceil(turn * self._new_share)


class _ByCategory:
    """A category's chance goes by the square root of its size, so one that floods the file leaves room for others."""

    def __init__(self, file: TaskFile, rows: np.ndarray) -> None:
        self._rows = rows[np.argsort(file.keys[rows], kind="stable")]
        categories = np.asarray(file.rows.categories)[self._rows]
        self._bounds = np.cumsum(np.bincount(categories)[categories] ** -0.5)

    def draw(self, rng: Random) -> int:
        return int(self._rows[np.searchsorted(self._bounds, rng.random() * self._bounds[-1])])
