"""One generation: an ordinary run that starts from the incumbent and draws its own tasks."""

import logging
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import pyarrow as pa

from verigrad.config.schema import Pipeline
from verigrad.continual.history import History, name_of
from verigrad.errors import DivergedError, InputError, RewardDownError, RunError
from verigrad.hashing import derive_seed
from verigrad.loop.other_run import OtherRunError, refuse_other_run
from verigrad.loop.plan import Plan
from verigrad.loop.splits import draw_split, split_for
from verigrad.policy.locate import pin_adapter
from verigrad.problems.source import OutOfTasksError
from verigrad.sources.mix import task_source
from verigrad.store.files import read_json, write_json
from verigrad.store.parquet import read_table
from verigrad.store.run_folder import LINEAGE, RunFolder
from verigrad.tables.columns import make_table
from verigrad.tables.schemas import TableError

logger = logging.getLogger(__name__)

# Failures in a row, with no round between them.
_TRIES = 3


class Generation:
    def __init__(self, history: History, name: str, config: Pipeline) -> None:
        """The first generation that has no outcome yet, so one that was interrupted is taken up again."""
        self.history, self.number, self.parent = history, history.next_generation(), history.incumbent()
        self.folder = history.folder_of(self.number)
        self._first_start, self._commit = config.lora.start, _git_commit()
        start = str(history.adapter_of(self.parent)) if self.parent else config.lora.start
        seed = derive_seed(config.training_seed, "generation", self.number)
        changes = {
            "lora": config.lora.model_copy(update={"start": start}),
            "tasks": config.tasks.model_copy(update={"seed": seed}),
        }
        self.plan = Plan.pinned(name, config.model_copy(update=changes))

    def spend_test_tasks(self) -> pa.Table:
        """From now on no other generation is tested on them, or on this one's validation tasks."""
        tasks = self.test_tasks()
        spent = {*tasks["id"].to_pylist(), *split_for(self.plan, self.folder, "validation")["id"].to_pylist()}
        self.history.spend(self.number, spent)
        return tasks

    def test_tasks(self) -> pa.Table:
        """From the validation share, which nothing trains on, less every task that any choice was made by."""
        config = self.plan.text
        seed, used = derive_seed(config.training_seed, self.plan.name, "promotion"), set(self._chosen_by())
        try:
            tasks = task_source(config).take("validation", seed, config.promotion.size, exclude=used)
            if len(tasks) < config.promotion.size:
                raise OutOfTasksError(f"The task files have {len(tasks):,} more.")
        except OutOfTasksError as error:
            raise InputError(
                f"promotion.size: too few unused tasks are left, after {len(used):,}. {error.cause} "
                "Add rows, take that level or family out of the pipeline, or lower promotion.size."
            ) from error
        return make_table("split", tasks)

    def _chosen_by(self) -> Iterator[str]:
        yield from self.history.spent_before(self.number)
        yield from split_for(self.plan, self.folder, "validation")["id"].to_pylist()
        # The adapter that the whole line started from may have been chosen too, by its run and by another line.
        if self._first_start and (lineage := Path(self._first_start).resolve() / LINEAGE).exists():
            if (stored := RunFolder(lineage.parent.parent).split("validation")).exists():
                yield from read_table(stored, "split")["id"].to_pylist()
            else:
                config = Pipeline.model_validate(read_json(lineage)["config"])
                yield from draw_split(config, "validation")["id"].to_pylist()
            other = History(lineage.parent.parent.parent)
            yield from other.spent_before(other.next_generation())

    def note_failure(self, error: Exception) -> None:
        """A fault may pass, but one that comes every time must not hold a schedule up for good."""
        if isinstance(error, RewardDownError):
            return
        path, rounds = self.folder.work / "failures.json", self.folder.finished_rounds()
        earlier = read_json(path) if path.exists() else {}
        count = 1 + (earlier["count"] if earlier.get("rounds") == rounds else 0)
        if isinstance(error, DivergedError) or count >= _TRIES:
            self.abandon(str(error) or type(error).__name__)
        else:
            write_json(path, {"rounds": rounds, "count": count})

    def abandon(self, cause: str) -> None:
        with self.history.editing():
            self._add("abandoned", self.history.incumbent(), f"Generation {self.number} was abandoned. {cause}")

    def enter_outcome(self) -> None:
        """The last step of a generation, so that a kill before it leaves one that can be finished."""
        test, summary = read_json(self.folder.promotion), read_json(self.folder.summary)
        adapter = self.folder.adapters[test["candidate"]]
        details = {
            "adapter": adapter.relative_to(self.history.path).as_posix(),
            "weights": pin_adapter(adapter),
            "holdout_accuracy": summary[test["candidate"]]["accuracy"],
        }
        with self.history.editing():
            if (incumbent := self.history.incumbent()) != self.parent:
                cause = f"a rollback made {name_of(incumbent)} the incumbent while it trained"
                self._add("abandoned", incumbent, f"Generation {self.number} was abandoned: {cause}.", **details)
            elif test["passed"]:
                self._add("promoted", self.number, f"Generation {self.number} is promoted.", **details)
            else:
                message = f"Generation {self.number} is refused, and {name_of(incumbent)} stays."
                self._add("refused", incumbent, message, **details)

    def _add(self, outcome: str, incumbent: int, message: str, **details: object) -> None:
        fields = {"generation": self.number, "parent": self.parent, "commit": self._commit, **details}
        self.history.add(outcome=outcome, incumbent_after=incumbent, message=message, **fields)
        logger.log(logging.WARNING if outcome == "abandoned" else logging.INFO, "%s", message)
        # A generation is never resumed after its outcome, and a week of checkpoints would fill the disk.
        for state in (self.folder.checkpoints, self.folder.mirror):
            shutil.rmtree(state, ignore_errors=True)


@contextmanager
def next_generation(history: History, name: str, config: Pipeline) -> Iterator[Generation]:
    """The caller trains it and tests it."""
    with history.training():
        with history.editing():
            generation = Generation(history, name, config)
        while not _can_go_on(generation):
            generation = Generation(history, name, config)
        logger.info("Generation %d starts from %s.", generation.number, name_of(generation.parent))
        # Tried now, so that running out of them costs no training.
        generation.test_tasks()
        with generation.folder.locked():
            try:
                yield generation
            except Exception as error:
                # If the disk is what failed, the first error is the one to report.
                with suppress(InputError, RunError):
                    generation.note_failure(error)
                raise
            generation.enter_outcome()


def _can_go_on(generation: Generation) -> bool:
    try:
        refuse_other_run(generation.plan, generation.folder)
    except OtherRunError:
        generation.abandon("It was left unfinished, and its settings or the incumbent have changed since.")
        return False
    except TableError as error:
        generation.abandon(str(error))
        return False
    return True


def _git_commit() -> str | None:
    """Of the workspace, with `-dirty` if a tracked file has been edited."""
    if not shutil.which("git"):
        return None
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip() or None
