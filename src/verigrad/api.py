"""The Python interface, which `verigrad run` uses too."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from verigrad.config.credentials import withhold
from verigrad.config.overrides import as_overrides
from verigrad.experiments.continual.line import History
from verigrad.experiments.launch import Launch, run_directly
from verigrad.experiments.torchrun import led_by_first_rank
from verigrad.experiments.workspace import Workspace
from verigrad.store.files import read_json
from verigrad.store.parquet import read_whole_table
from verigrad.store.run_folder import ROUND_TABLES, RunFolder
from verigrad.util.errors import InputError, repeat_lost_stops, suggest
from verigrad.util.paths import find_root
from verigrad.util.telemetry import turn_off_telemetry
from verigrad.util.terminal import show_log


class Run:
    """A run folder. `summary` and `table` read what is there now."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder = RunFolder.existing(Path(folder).expanduser().resolve())
        self.folder = self._folder.path
        self.adapter = self._folder.adapters["final"]
        self.report = self._folder.report

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r})"

    @property
    def summary(self) -> dict[str, Any]:
        return read_json(self._folder.summary)

    def table(self, name: str) -> pa.Table:
        """One of the round tables, over all finished rounds."""
        if name not in (names := (*ROUND_TABLES, "timings")):
            raise InputError(f"There is no table '{name}'. {suggest(name, names)}")
        return read_whole_table(self._folder, name)


class SkippedRun(Run):
    """A continual run that had nothing to do. Its folder is its line's, and its adapter is the incumbent's."""

    def __init__(self, history: History) -> None:
        self._folder = RunFolder(history.path)
        self._event = history.events()[-1]
        self.folder = history.path
        self.adapter = history.promoted
        self.report = self._folder.report

    @property
    def summary(self) -> dict[str, Any]:
        return self._event.as_summary()


def run(
    name: str,
    overrides: Mapping[str, Any] | Sequence[str] | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    workspace: str | os.PathLike[str] | None = None,
    prefect: bool = True,
    continual: bool = False,
) -> Run:
    """Run or resume a pipeline of pipelines.yaml, as `verigrad run` does."""
    turn_off_telemetry()
    show_log()
    repeat_lost_stops()
    settings, folder = as_overrides(overrides), None if out is None else Path(out).expanduser().resolve()
    root = find_root(None if workspace is None else Path(workspace).expanduser())

    def lead() -> str:
        launch = Launch(Workspace(root), name, settings, folder, continual=continual)
        if not prefect:
            run_directly(launch)
            return str(launch.folder.path)
        with launch.workspace.flows():
            from verigrad.orchestration.server import start_flow

            return str(start_flow("train", name, withhold(settings), folder and str(folder), continual)["folder"])

    # Paths in pipelines.yaml start from its folder, as they do under DVC and Prefect.
    with contextlib.chdir(root):
        finished = Path(led_by_first_rank(lead)).resolve()
        is_line = continual and finished == Workspace(root).line_of(name).resolve()
        return SkippedRun(History(finished)) if is_line else Run(finished)
