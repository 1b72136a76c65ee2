"""Where everything lies in a run folder, and the lock that guards it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from verigrad.errors import InputError

ROUND_TABLES = ("tasks", "rollouts", "verdicts", "batch", "metrics", "evaluation")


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
        self.adapters = {"final": path / "adapter", "best": path / "best", "ema": path / "ema"}
        # Outside DVC's outputs, which DVC deletes before it reruns a stage.
        self.work = path / ".work"
        self.checkpoint = self.work / "checkpoint.safetensors"

    def plan(self, concern: str) -> Path:
        return self.path / "plan" / f"{concern}.json"

    def split(self, name: str) -> Path:
        return self.path / "splits" / f"{name}.parquet"

    def round_table(self, name: str, number: int) -> Path:
        return self.rounds / name / f"{number:07d}.parquet"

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
        lock = FileLock(self.work / "lock", blocking=False)
        try:
            self.work.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout as error:
            raise InputError(f"{self.path}: another run is using this folder. Wait, or choose another.") from error
        except OSError as error:
            raise InputError(f"{self.path}: cannot be used as a run folder: {error.strerror}.") from error
        try:
            yield
        finally:
            lock.release()
