"""Where everything lies in a run folder, and the lock that guards it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from verigrad.errors import InputError
from verigrad.store.files import holding, numbered_files

ROUND_TABLES = ("tasks", "rollouts", "verdicts", "batch", "metrics", "evaluation")
# In an adapter's folder.
LINEAGE = "lineage.json"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.json"
        self.training = path / "training.json"
        self.summary = path / "summary.json"
        self.report = path / "report.html"
        self.rounds = path / "rounds"
        self.baseline = path / "holdout" / "baseline.parquet"
        self.trained = path / "holdout" / "trained.parquet"
        self.benchmarks = {name: path / "benchmarks" / f"{name}.parquet" for name in ("baseline", "final")}
        self.adapters = {"final": path / "adapter", "best": path / "best", "ema": path / "ema"}
        # Only in a generation of continual training.
        self.promotion = path / "promotion.json"
        self.promotion_answers = path / "promotion.parquet"
        # Outside DVC's outputs, which DVC deletes before it reruns a stage.
        self.work = path / ".work"
        self.checkpoints = self.work / "checkpoints"
        self.mirror = self.work / "mirror"
        self.set_aside = self.work / "set-aside"

    @classmethod
    def existing(cls, path: Path) -> "RunFolder":
        if not (folder := cls(path)).config.is_file() or not folder.plan("train").is_file():
            cause = "is not a run folder, such as data/runs/NAME" if path.exists() else "does not exist"
            raise InputError(f"{path}: {cause}.")
        return folder

    def plan(self, concern: str) -> Path:
        return self.path / "plan" / f"{concern}.json"

    def split(self, name: str) -> Path:
        return self.path / "splits" / f"{name}.parquet"

    def table_folder(self, name: str) -> Path:
        return self.path / "timings" / "rounds" if name == "timings" else self.rounds / name

    def round_table(self, name: str, number: int) -> Path:
        return self.table_folder(name) / f"{number:07d}.parquet"

    def timing_of(self, holdout_table: Path) -> Path:
        return self.path / "timings" / f"{holdout_table.stem}.json"

    def finished_rounds(self) -> int:
        """A round's metrics are the last of its tables to be written."""
        return max(numbered_files(self.table_folder("metrics")), default=0)

    def refuse_unfinished_round(self, number: int) -> None:
        finished = self.finished_rounds()
        if not 1 <= number <= finished:
            has = f"rounds 1 to {finished}" if finished else "no finished round"
            raise InputError(f"--round {number}: {self.path} has {has}.")

    def refuse_if_busy(self) -> None:
        if self.work.is_dir():
            with self.locked():
                pass

    def refuse_foreign_files(self) -> None:
        """A run replaces files such as `adapter/`, so it must not move into a folder that holds other things."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path}: is a file, so it cannot be a run folder.")
        if (
            self.path.is_dir()
            and not self.work.exists()
            and not (self.plan("train").exists() or self.round_table("evaluation", 0).exists())
        ):
            others = sorted(entry.name for entry in self.path.iterdir() if not entry.name.startswith("."))
            if others:
                raise InputError(f"{self.path}: is not a run folder, and holds '{others[0]}'. Choose an empty one.")

    @contextmanager
    def locked(self) -> Iterator[None]:
        # First, since the lock's own folder would make any folder look like a run.
        self.refuse_foreign_files()
        with holding(self.work / "lock", f"{self.path}: another run is using this folder. Wait, or choose another."):
            yield
