"""A file as a source of tasks: which split each row is in, and the order in which rows are drawn."""

import copy
import itertools
import json
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from random import Random

import numpy as np

from verigrad.envs.episodes.opening import opening_of
from verigrad.envs.sources.row_reader import content_key, for_table, whole_prompt
from verigrad.envs.sources.task_rows import UNSTATED, NoRowsError, TaskRows
from verigrad.problems.task_source import Slot, Source
from verigrad.types import SPLITS, Split, Task
from verigrad.util.hashing import derive_seed, digest

LEFT_OUT = -1
# Of the hold-out, and of validation.
Shares = tuple[float, float]


class TaskFile:
    def __init__(self, name: str, rows: TaskRows, id_prefix: str = "", shares: Shares | None = (0.125, 0.125)) -> None:
        """Assign each row to a split. Without `shares` the rows are not split, and are all drawn as "train"."""
        self.name = name
        self.rows = rows
        self._id_prefix = id_prefix
        self.keys = np.frombuffer(rows.keys, ">u8").astype(np.uint64)
        # Of the question alone, without any conversation before it.
        self.question_keys = np.frombuffer(rows.question_keys, ">u8")
        # An index into SPLITS for each row, or LEFT_OUT.
        self.splits = np.full(len(rows), LEFT_OUT, np.int8)
        stated = np.asarray(rows.stated)[~rows.unusable]
        self.splits[~rows.unusable] = _initial_splits(self.keys[~rows.unusable], stated, shares) if shares else 0
        self.notes = rows.notes()
        only = set(np.unique(stated).tolist())
        if shares and only in ({1}, {2}):
            self.notes.append(f"{name}: every row is marked for {SPLITS[only.pop()]}, yet most will be trained on.")
        # A row whose id an earlier row of its split has goes by its content's hash.
        self._keeps_id = np.zeros(len(rows), bool)
        ids = np.asarray(rows.ids) + self.splits
        self._keeps_id[np.unique(ids, return_index=True)[1]] = True

    def sizes(self) -> dict[str, int]:
        return {split: len(self.rows_in(split)) for split in SPLITS}

    def rows_in(self, split: Split) -> np.ndarray:
        return np.flatnonzero(self.splits == SPLITS.index(split))

    def task(self, index: int) -> Task:
        task = self.rows[index]
        own = task["id"] and self._keeps_id[index]
        identity = self._id_prefix + task["id"] if own else digest(whole_prompt(task["question"], task["messages"]))
        return task | {"id": identity}

    def rows_of(self, task: Task) -> np.ndarray:
        """The rows that have the question of a task from a table."""
        return np.flatnonzero(self.keys == np.uint64(key_of_task(task)))

    def leave_out(self, marked: np.ndarray, cause: str) -> None:
        found = np.flatnonzero(marked & (self.splits != LEFT_OUT))
        if len(found):
            self.splits[found] = LEFT_OUT
            self.notes.append(f"{self.rows.place(found[0])}: {cause} Rows left out like this: {len(found):,}.")

    def with_answers_only(self) -> "TaskFile":
        """A copy for supervised training, without the rows that have nothing to teach. The others keep their order."""
        answered = copy.copy(self)
        answered.splits = self.splits.copy()
        answered.splits[self.rows.unanswered] = LEFT_OUT
        if not answered.sizes()["train"]:
            raise NoRowsError(f"{self.name}: no training row has an answer, which supervised training needs.")
        return answered

    def tasks(self, split: Split, seed: int, slots: Iterator[Slot], exclude: Collection[str]) -> Iterator[Task]:
        """Draw a split's rows. Training goes through them again and again, in a new order each time."""
        members = self.rows_in(split)
        if not len(members):
            return
        first, skipped = divmod(next(slots).turn, len(members))
        for epoch in itertools.count(first) if split == "train" else range(first, 1):
            tasks = (for_table(self.task(index)) for index in shuffled(members, self.keys, seed, epoch)[skipped:])
            wanted = (task for task in tasks if task["id"] not in exclude)
            if task := next(wanted, None):
                yield task
                yield from wanted
            elif split == "train" and not skipped:
                raise NoRowsError(f"{self.name}: its solved examples leave no row to train on. Lower prompt.examples.")
            skipped = 0


def key_of_task(task: Task) -> int:
    """What a file's `keys` has for the question of a task from a table."""
    if (key := opening_of(task).row_key) is not None:
        return key
    return int.from_bytes(content_key(whole_prompt(task["question"], json.loads(task.get("messages") or "null"))))


def shuffled(rows: np.ndarray, keys: np.ndarray, seed: int, epoch: int) -> np.ndarray:
    """Order rows by their keys, mixed with a seed by SplitMix64's last step. Added rows do not reorder the others."""
    mixed = keys[rows] ^ np.uint64(derive_seed(seed, epoch))
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    return rows[np.argsort(mixed ^ (mixed >> np.uint64(31)), kind="stable")]


def _initial_splits(keys: np.ndarray, stated: np.ndarray, shares: Shares) -> np.ndarray:
    """Keep the splits that the file states, and take those that it lacks from its other rows by content."""
    # Each key is a point from 0 to 1. Its last three bits lead, so that shares of an eighth agree with `split_of`.
    points = (keys % 8 + (keys >> np.uint64(32)) / 2**32) / 8
    # The hold-out takes the first stretch, and validation the next.
    holdout, validation = shares
    by_content = (points < holdout).astype(np.int8) + (points < holdout + validation)
    stated_splits = np.unique(stated)
    # A file with one split has nothing to keep apart.
    if len(stated_splits) == 1:
        return by_content
    by_content[np.isin(by_content, stated_splits)] = 0
    return np.where(np.isin(stated, (UNSTATED, 0)), by_content, stated)


def leave_out_repeats(files: Sequence[TaskFile]) -> None:
    """Keep each question once over all the files, in the most guarded split that has it."""
    keys, splits = (np.concatenate([getattr(file, name) for file in files]) for name in ("keys", "splits"))
    questions, answers = (np.concatenate([getattr(f.rows, name) for f in files]) for name in ("questions", "answers"))
    starts = np.cumsum([0, *(len(file.rows) for file in files)])
    guarded_first = np.argsort(-splits, kind="stable")

    def keeper(values: np.ndarray) -> np.ndarray:
        _, first, inverse = np.unique(values[guarded_first], return_index=True, return_inverse=True)
        kept = np.empty_like(guarded_first)
        kept[guarded_first] = guarded_first[first][inverse]
        return kept

    def place(index: int) -> str:
        number = int(np.searchsorted(starts, index, "right")) - 1
        return files[number].rows.place(index - starts[number])

    twin = keeper(keys)
    original = keeper(questions)
    in_use = splits != LEFT_OUT
    leaks = in_use & (splits != splits[twin])
    repeats = in_use & ~leaks & (original != np.arange(len(keys)))
    clashes = repeats & (answers != answers[original])
    kinds = [
        (leaks, twin, "the question would leak: it is also in a held-back split, at {}."),
        (clashes, original, "the question repeats that of {}, with another answer."),
        (repeats & ~clashes, original, "the question repeats that of {}."),
    ]
    for file, start, end in zip(files, starts, starts[1:], strict=False):
        for marked, other, note in kinds:
            own = marked[start:end]
            if own.any():
                file.leave_out(own, note.format(place(other[start + own.argmax()])))


# After this many, the new rows are drawn like any others, so that a handful is not learned by heart.
_PASSES = 4


def with_rehearsal(file: TaskFile, new_keys: np.ndarray, share: float, examples: Sequence[Task]) -> Source:
    """A source that draws the file's new rows in turn, and gives `share` of the draws to its old ones, if any."""
    rows = file.rows_in("train")
    rows = rows[~np.isin(file.keys[rows], np.array(list(map(key_of_task, examples)), np.uint64))]
    is_new = np.isin(file.keys[rows], new_keys)
    return file if is_new.all() else _Rehearsal(file, rows[is_new], rows[~is_new], share)


class _Rehearsal:
    def __init__(self, file: TaskFile, new: np.ndarray, old: np.ndarray, share: float) -> None:
        self.name = file.name
        self._file = file
        self._new = new
        self._new_share = 1 - share
        self._draw_old = _by_category(file, old)
        self._draw_any = _by_category(file, np.concatenate([old, new]))

    def tasks(self, split: Split, seed: int, slots: Iterator[Slot], exclude: Collection[str]) -> Iterator[Task]:
        assert split == "train"
        first = next(slots).turn
        passes = (shuffled(self._new, self._file.keys, seed, epoch) for epoch in range(_PASSES))
        new = itertools.islice(itertools.chain.from_iterable(passes), self._new_before(first), None)
        for turn in itertools.count(first):
            rng = Random(derive_seed(seed, "rehearsal", self.name, turn))
            if self._new_before(turn) >= _PASSES * len(self._new):
                index = self._draw_any(rng)
            elif self._new_before(turn + 1) > self._new_before(turn):
                index = next(new)
            else:
                index = self._draw_old(rng)
            yield for_table(self._file.task(index))

    def _new_before(self, turn: int) -> int:
        return math.ceil(turn * self._new_share)


def _by_category(file: TaskFile, rows: np.ndarray) -> Callable[[Random], int]:
    """A way to draw rows. A category's chance goes by the square root of its size, so that none floods the draws."""
    rows = rows[np.argsort(file.keys[rows], kind="stable")]
    categories = np.asarray(file.rows.categories)[rows]
    bounds = np.cumsum(np.bincount(categories)[categories] ** -0.5)
    return lambda rng: int(rows[np.searchsorted(bounds, rng.random() * bounds[-1])])
