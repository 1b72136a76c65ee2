"""Log a run to MLflow."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock
from mlflow import MlflowClient, MlflowException
from mlflow.entities import Metric, Param, RunData, RunTag

from verigrad.report.trackers.messages import Closing, Step, TrackedRun

# MLflow chooses a run's id itself.
_ID_TAG = "verigrad.run"
_STATUSES = {"completed": "FINISHED", "failed": "FAILED", "interrupted": "KILLED"}
# The most that a parameter may hold.
_LONGEST_VALUE = 6000


def _create_database(path: Path) -> None:
    """Make it whole or not at all. MLflow takes many steps for that, which a kill or a second run would spoil."""
    if path.exists():
        return
    with FileLock(path.with_name(f".{path.name}.lock")):
        if not path.exists():
            partial = path.with_name(f".{path.name}.partial")
            for left in (partial, Path(f"{partial}-journal")):
                left.unlink(missing_ok=True)
            MlflowClient(f"sqlite:///{partial}").search_experiments()
            partial.rename(path)


class Mlflow:
    def __init__(self, run: TrackedRun) -> None:
        # It would try for minutes, and the run tries again itself.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
        if local := re.fullmatch(r"sqlite:///([^?]+)", run.place):
            _create_database(Path(local[1]))
        self._client = client = MlflowClient(run.place)
        experiment = self._experiment(run.project)
        found = client.search_runs([experiment], f"tags.`{_ID_TAG}` = '{run.id}'", max_results=1)
        stored = found[0] if found else client.create_run(experiment, tags={_ID_TAG: run.id}, run_name=run.name)
        self._id = stored.info.run_id
        if found:
            client.update_run(self._id, "RUNNING", run.name)
        # Steps are sent in order, so each curve's last point says how far it is. A whole history takes long to fetch.
        self._last = {metric.key: (metric.step, metric.value) for metric in stored.data.to_proto().metrics}
        self._log_settings(run, stored.data)

    def _experiment(self, project: str | None) -> str:
        if not project and (number := os.environ.get("MLFLOW_EXPERIMENT_ID")):
            return number
        name = project or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "verigrad"
        if found := self._client.get_experiment_by_name(name):
            return str(found.experiment_id)
        try:
            return str(self._client.create_experiment(name))
        except MlflowException:
            # A comparison's runs start together.
            if found := self._client.get_experiment_by_name(name):
                return str(found.experiment_id)
            raise

    def _log_settings(self, run: TrackedRun, earlier: RunData) -> None:
        """A parameter cannot change, so one that has, as `rounds` may, gets its new value as a tag."""
        texts = {
            key: (value if isinstance(value, str) else json.dumps(value))[:_LONGEST_VALUE]
            for key, value in run.settings.items()
        }
        params = [Param(key, text) for key, text in texts.items() if key not in earlier.params]
        shown = earlier.params | earlier.tags
        tags = [RunTag(key, text) for key, text in texts.items() if shown.get(key, text) != text]
        self._client.log_batch(self._id, params=params, tags=tags, synchronous=True)

    def log(self, steps: Sequence[Step]) -> None:
        metrics = [
            Metric(name, value, round(1000 * step.time), step.round)
            for step in steps
            for name, value in step.figures.items()
            if name not in self._last or step.round > self._last[name][0]
        ]
        self._client.log_batch(self._id, metrics, synchronous=True)

    def close(self, closing: Closing) -> None:
        if scores := closing.scores:
            # The hold-out may have been scored again, on other tasks.
            for name, value in scores.figures.items():
                if self._last.get(name) != (scores.round, value):
                    self._last.pop(name, None)
            self.log([scores])
        if closing.status in _STATUSES:
            self._client.set_terminated(self._id, _STATUSES[closing.status])
