"""One generation: an ordinary run that goes on from the line's last adapter, on a snapshot of the task files."""

import logging
import shutil
import subprocess
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from verigrad.envs.sources.locate import read_keys
from verigrad.envs.sources.mix import files_of, task_at
from verigrad.envs.sources.task_file import key_of_task, shuffled
from verigrad.envs.sources.task_rows import NoRowsError
from verigrad.experiments.continual.gate import FEWEST_TEST_TASKS, TASKS_A_CATEGORY, next_start
from verigrad.experiments.continual.line import History
from verigrad.experiments.continual.snapshotting import (
    names_to_copy,
    reading,
    snapshot_of,
    store_examples,
    take_snapshot,
)
from verigrad.experiments.plans import (
    keep_defaults,
    make_plan,
    require_text,
    resume_plan,
    stored_plans,
    with_defaults_of,
)
from verigrad.loop.plan import Plan
from verigrad.loop.resuming import OtherRunError, refuse_other_run
from verigrad.model.pinning import pin_adapter
from verigrad.problems.task_source import TaskSource
from verigrad.report.view import name_of
from verigrad.store.files import TableError, read_json, write_json
from verigrad.store.parquet import read_table
from verigrad.store.run_folder import LINEAGE, RunFolder
from verigrad.text.fitting import fit
from verigrad.text.settings import TextPipeline
from verigrad.text.splits import draw_split, scorable, take_held_back
from verigrad.types import Task
from verigrad.util.errors import DivergedError, InputError, RewardDownError, RunError
from verigrad.util.hashing import derive_seed, digest
from verigrad.util.rows import group_by

logger = logging.getLogger(__name__)

# As a multiple of `promotion.size`, so that a file with thousands of categories is not tested for hours.
_MOST_EXTRA = 4
_FOLLOW_THE_FILES = {"sampler.max_new_tokens", "sampler.stop"}
_KEPT_BY_A_LINE = ("prompt", "algorithm", "training", "rounds", "evaluation")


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
    sample = take_held_back(config, "validation", seed, size)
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
    extra = [task_at(file, index, config) for _, file, index in wanted[: _MOST_EXTRA * size]]
    extra = list(scorable(config, extra))
    return PromotionTasks(sample, extra, {task["id"]: ages[key_of_task(task)] for task in (*sample, *extra)})


# Failures in a row, with no round between them.
_TRIES = 3


class NothingToDoError(Exception):
    """The line has to wait for more rows. That is no failure."""


class Generation:
    """The first generation that has no outcome yet. `begin` or `take_up` gives it its `plan`."""

    plan: Plan

    def __init__(self, history: History, config: TextPipeline, line: Plan, folder: RunFolder | None = None) -> None:
        """`config` is the pipeline as it is written, and `line` is the same, pinned."""
        self.history = history
        self.number = history.next_generation()
        self.parent = history.incumbent()
        self.folder = folder or history.folder_of(self.number)
        self.snapshot = snapshot_of(self.folder)
        self._commit = _git_commit()
        # A line keeps its defaults as a run does, since each generation goes on from an earlier one's adapter.
        latest = next((plan for run in (self.folder, *history.earlier_runs()) for plan in stored_plans(run)), None)
        if latest:
            config = with_defaults_of(latest, config)
            line = keep_defaults(line, latest)
        self._line = line
        self._is_first, self._fitted = not latest, dict(latest.fitted if latest else {})
        self._pinned = require_text(line.config, line.name)
        self._origin = digest(
            self._pinned.model.name, self._pinned.model.revision, config.lora.model_dump(), line.parent
        )
        # The generation that it trains from.
        self.start = history.start(self._origin)
        start = self.adapter_of(self.start)
        seed = derive_seed(config.training_seed, "generation", self.number)
        changes = {
            "lora": config.lora.model_copy(update={"start": start and str(start)}),
            "tasks": config.tasks.model_copy(update={"seed": seed}),
        }
        self._config = config.model_copy(update=changes)
        self._has_files = bool(names_to_copy(config))

    @property
    def config(self) -> TextPipeline:
        return require_text(self.plan.config, self.plan.name)

    def adapter_of(self, generation: int) -> Path | None:
        """The folder of a generation's adapter. The starting policy has none, unless `lora.start` gives one."""
        if generation == self.number:
            return self.folder.adapters["final"]
        if generation:
            return self.history.adapter_of(generation)
        return Path(self._pinned.lora.start) if self._pinned.lora.start else None

    def begin(self) -> None:
        """Take the snapshot, and find out before any training whether there is enough to train and test on."""
        self.folder.refuse_foreign_files()
        self.folder.work.mkdir(parents=True, exist_ok=True)
        try:
            self._begin()
        except BaseException:
            # Nothing was trained on it. The folders go only if that leaves them empty.
            shutil.rmtree(self.snapshot.path, ignore_errors=True)
            with suppress(OSError):
                self.folder.work.rmdir()
                self.folder.path.rmdir()
            raise

    def _begin(self) -> None:
        try:
            if self._has_files:
                start = self._start_run()
                runs = [*filter(None, [start]), *self.history.earlier_runs()]
                take_snapshot(self.snapshot, self._config, start, runs)
                self._fit()
                store_examples(self.snapshot, self._config, runs)
            self._pin()
            # As the next run will have it, which can then tell that nothing has changed.
            self._line = keep_defaults(self._line, self.plan)
            _refuse_too_few_rows(self.config)
        except NoRowsError as error:
            raise NothingToDoError(f"There are too few rows yet. {error}") from error
        tested = self.history.tested()
        if tested and tested[-1].basis is not None and tested[-1].basis == self._basis():
            raise NothingToDoError(f"No row or setting has changed since generation {tested[-1].generation}.")
        needed = min(FEWEST_TEST_TASKS, self.config.promotion.size)
        found = len(self.evidence.sample)
        if found < needed:
            raise NothingToDoError(f"The files have {found} rows to test on, and a decision needs {needed}.")

    def _fit(self) -> None:
        """A line is fitted to its first generation's files. After that, only the limits of an answer follow them."""
        if not (self._is_first or self._fitted.keys() & _FOLLOW_THE_FILES):
            return
        copied = {"model": self._pinned.model, "tasks": reading(self.snapshot, self._config).tasks}
        copy = self._config.model_copy(update=copied)
        config, reasons = fit(copy, () if self._is_first else _KEPT_BY_A_LINE)
        kept = {name: getattr(self._config, name) for name in copied}
        self._config = config.model_copy(update=kept)
        self._fitted |= reasons

    def take_up(self) -> bool:
        """Go on with the rounds that its folder has, on the snapshot that they had. If it cannot, it is abandoned."""
        try:
            self._pin()
            refuse_other_run(self.plan, self.folder)
        except OtherRunError:
            self.abandon("It was left unfinished, and its settings or the incumbent have changed since.")
        except InputError as error:
            self.abandon(f"It was left unfinished, and cannot go on: {error}")
        else:
            return True
        return False

    def _pin(self) -> None:
        config = reading(self.snapshot, self._config) if self._has_files else self._config
        fitted = tuple(f"{key}." for key in self._fitted)
        newer = {key: value for key, value in self._line.newer_defaults.items() if not f"{key}.".startswith(fitted)}
        plan = replace(make_plan(self._line.name, config), newer_defaults=newer, fitted=self._fitted)
        self.plan = resume_plan(plan, self.folder)

    def _start_run(self) -> RunFolder | None:
        """The run that made the adapter that this one trains from, if it is there."""
        adapter = self.adapter_of(self.start)
        if not (adapter and (adapter / LINEAGE).exists()):
            return None
        run = RunFolder(adapter.resolve().parent)
        return run if run.split("examples").exists() else None

    def _basis(self) -> str | None:
        """A hash of the rows and the settings. There is none where tasks are generated, as those are always new."""
        line, inputs = self._line, self.plan.inputs
        if any(entry.is_generated for entry in self._pinned.tasks.entries):
            return None
        retained = [inputs["tasks"].get(entry.name) for entry in self._pinned.retention.sources]
        settings = line.identity("train") | {"inputs": inputs["reward"]}
        others = self._pinned.model_dump(mode="json", include={"promotion", "retention"})
        rows = read_keys(self.snapshot.rows).tolist()
        return digest(rows, retained, list(inputs["algorithm"].values()), settings, others)

    @cached_property
    def evidence(self) -> PromotionTasks:
        """The tasks that it is tested on."""
        first: dict[str, list[Task]] = {}
        for run in reversed(self.history.earlier_runs()) if self._has_files else ():
            first = group_by(_test_tasks(run), "category") | first
        earlier = _test_tasks(self.history.folder_of(self.parent))
        return draw_promotion_tasks(self.config, earlier, [task for tasks in first.values() for task in tasks])

    def note_failure(self, error: Exception) -> None:
        """Count a failure, and abandon the generation if it keeps failing, so that a schedule is not held up."""
        if isinstance(error, RewardDownError):
            return
        path = self.folder.work / "failures.json"
        rounds = self.folder.finished_rounds()
        earlier = read_json(path) if path.exists() else {}
        count = 1 + (earlier["count"] if earlier.get("rounds") == rounds else 0)
        if isinstance(error, DivergedError | OtherRunError) or count >= _TRIES:
            self.abandon(str(error) or type(error).__name__)
        else:
            write_json(path, {"rounds": rounds, "count": count})

    def abandon(self, cause: str) -> None:
        with self.history.editing():
            self._add("abandoned", self.history.incumbent(), f"Generation {self.number} was abandoned. {cause}")

    def enter_outcome(self) -> None:
        """Add the outcome to the history. It is the last step, so a generation that is killed can be finished."""
        test = read_json(self.folder.promotion)
        adapter = self.folder.adapters["final"]
        details = {
            "adapter": adapter.relative_to(self.history.path).as_posix(),
            "weights": pin_adapter(adapter),
            "holdout_accuracy": test["holdout"]["candidate"] / test["holdout"]["tasks"],
            **{name: test[name] for name in ("test", "holdout", "losses", "record_holders")},
        }
        with self.history.editing():
            if (incumbent := self.history.incumbent()) != self.parent:
                cause = f"a rollback made {name_of(incumbent)} the incumbent while it trained"
                self._add("abandoned", incumbent, f"Generation {self.number} was abandoned: {cause}.", **details)
                return
            outcome = test["outcome"]
            was_refused = [each.outcome for each in self.history.tested()][-1:] == ["refused"]
            following = next_start(outcome, self.number, self.start, incumbent, was_refused=was_refused)
            message = {
                "promoted": "is promoted.",
                "undecided": f"is undecided, so {name_of(incumbent)} stays. The next one goes on from it.",
                "refused": f"is refused, and {name_of(incumbent)} stays.",
            }[outcome]
            details |= {"next_start": following, "origin": self._origin, "basis": self._basis()}
            incumbent = self.number if outcome == "promoted" else incumbent
            self._add(outcome, incumbent, f"Generation {self.number} {message}", **details)

    def _add(self, outcome: str, incumbent: int, message: str, **details: object) -> None:
        fields = {"generation": self.number, "parent": self.parent, "start": self.start, "commit": self._commit}
        self.history.add(outcome=outcome, incumbent_after=incumbent, message=message, **fields, **details)
        logger.log(logging.WARNING if outcome == "abandoned" else logging.INFO, "%s", message)
        # A generation is never resumed after its outcome, and a week of checkpoints would fill the disk.
        self.folder.remove_working_state()


@contextmanager
def next_generation(history: History, config: TextPipeline, line: Plan) -> Iterator[Generation | None]:
    """Lock the generation that is due, for the caller to train and test. It is None if the line has to wait."""
    with history.training():
        history.keep_out_of_git()
        generation = _due(history, config, line)
        if not generation:
            yield None
            return
        logger.info("Generation %d starts from %s.", generation.number, name_of(generation.start))
        with generation.folder.locked():
            try:
                yield generation
            except Exception as error:
                # If the disk is what failed, the first error is the one to report.
                with suppress(InputError, RunError):
                    generation.note_failure(error)
                raise
            generation.enter_outcome()


def _due(history: History, config: TextPipeline, line: Plan) -> Generation | None:
    while True:
        with history.editing():
            generation = Generation(history, config, line)
        if not generation.folder.finished_rounds():
            break
        if generation.take_up():
            return generation
    try:
        generation.begin()
    except NothingToDoError as reason:
        history.skip(f"Nothing was trained. {reason}")
        return None
    return generation


def _refuse_too_few_rows(config: TextPipeline) -> None:
    """Raise if there is no hold-out row, or if a file has no row to train on beside its solved examples."""
    draw_split(config, "holdout")
    examples = draw_split(config, "examples")["id"].to_pylist()
    for file in files_of(config).values():
        TaskSource([file], config.tasks.levels).take("train", 0, 1, exclude=examples)


def _test_tasks(run: RunFolder) -> list[Task]:
    """The tasks that a generation was tested on. A missing or damaged table gives none, so the line goes on."""
    with suppress(TableError):
        return list(read_table(run.split("promotion"), "split").to_pylist())
    return []


def _git_commit() -> str | None:
    """The workspace's commit, with `-dirty` if a tracked file has been edited."""
    if not shutil.which("git"):
        return None
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip() or None
