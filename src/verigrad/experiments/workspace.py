"""A workspace is a folder with a pipelines.yaml."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from verigrad.config.pipelines_file import PipelinesFile
from verigrad.experiments.plans import settings_class
from verigrad.util.errors import InputError
from verigrad.util.paths import TEMPLATE, find_root, shown
from verigrad.util.user_code.local_modules import LocalModules

# For Prefect to read when it is imported. Its line for every task would bury the progress; its UI still gets them.
_PREFECT_LOGGING = {
    "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "CRITICAL",
    "PREFECT_LOGGING_EXTRA_LOGGERS": "verigrad",
    "PREFECT_LOGGING_TO_API_WHEN_MISSING_FLOW": "ignore",
}


class Workspace:
    def __init__(self, root: Path) -> None:
        self.root = root.resolve()
        self.graph = self.root / "dvc.yaml"
        self.inputs = self.root / "data" / "inputs"
        self.experiment_reports = shown(self.root / "reports" / "experiment")
        self._experiments = self.root / "data" / "experiments"
        self._lines = self.root / "data" / "continual"
        self.pipelines = PipelinesFile(shown(self.root / "pipelines.yaml"), settings_class)

    @classmethod
    def enter(cls) -> "Workspace":
        """Find the workspace and change to its root, which the paths in pipelines.yaml start from."""
        os.chdir(root := find_root())
        return cls(root)

    def experiment(self) -> tuple[str, Path]:
        """The pipeline that `dvc repro` runs, and its folder."""
        if self.pipelines.experiment is None:
            raise InputError("pipelines.yaml: has no 'experiment:' key to name the pipeline that DVC runs.")
        return self.pipelines.experiment, shown(self._experiments / self.pipelines.experiment)

    def is_experiment_folder(self, folder: Path) -> bool:
        return folder.resolve().is_relative_to(self._experiments.resolve())

    def folder_for(self, name: str, overrides: Sequence[str], out: Path | None) -> Path:
        """Choose a run's folder. Only the experiment may use that of `dvc repro`, since DVC outputs may not overlap."""
        is_experiment = name == self.pipelines.experiment and not overrides and self.graph.exists()
        default = self._experiments / name if is_experiment else self.root / "data" / "runs" / name
        if out is not None and self.is_experiment_folder(out) and out.resolve() != default.resolve():
            raise InputError(f"--out {shown(out)}: data/experiments belongs to `dvc repro`. Choose data/runs/NAME.")
        if out is not None and out.resolve().is_relative_to(self._lines.resolve()):
            raise InputError(f"--out {shown(out)}: data/continual belongs to --continual. Choose data/runs/NAME.")
        return shown(out or default)

    def line_of(self, name: str) -> Path:
        """Where a pipeline's generations go."""
        return shown(self._lines / name)

    def flows_root(self) -> Path:
        """The folder that holds flows/ and tasks/: the workspace's own, or else verigrad's."""
        return self.root if (self.root / "flows" / "train.py").exists() else TEMPLATE

    @contextmanager
    def flows(self) -> Iterator[None]:
        """Makes flows/ importable. Import Prefect only inside it.

        A notebook's own `flows` or `tasks` is put back after.
        """
        for name, value in _PREFECT_LOGGING.items():
            os.environ.setdefault(name, value)
        modules = LocalModules(self.flows_root(), {"flows", "tasks"})
        modules.swap_in()
        try:
            yield
        finally:
            modules.swap_out()
