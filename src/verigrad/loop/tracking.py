"""Keep a pipeline's experiment trackers up to date with its run folder, which is the record that they copy."""

import os
import re
import secrets
import time
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from verigrad.config.tracker_settings import Tracker
from verigrad.loop.plan import Plan, flatten
from verigrad.loop.summary import read_curves
from verigrad.report.trackers.delivery import Delivery
from verigrad.report.trackers.messages import TITLES, Closing, Step, TrackedRun
from verigrad.report.view import read_results
from verigrad.store.files import DamagedError, read_json, write_json, write_text
from verigrad.store.run_folder import RunFolder
from verigrad.store.tables import logged_figures
from verigrad.types import Row
from verigrad.util.errors import InputError
from verigrad.util.hashing import digest
from verigrad.util.redaction import redact

# In the workspace, for the trackers that are given no other place.
_HOME = Path("data", "tracking")
_INPUTS = Path("data", "inputs")
# How long a run that has ended waits for its trackers, and one that was told to stop.
_LAST_SECONDS, _HURRIED_SECONDS = 30.0, 5.0
# The names that every tracker takes. MLflow has the strictest rule.
_PLAIN_NAME = re.compile(r"[\w-]+(?:[./ ][\w-]+)*")
_LONGEST_NAME = 200


def check_trackers(plan: Plan, folder: RunFolder) -> None:
    """Refuse a tracker whose client is missing, or whose files would lie among those that DVC stores."""
    for tracker in plan.config.tracking:
        title = TITLES[tracker.name]
        # A folder of logs that has the client's name is found too, but has no origin.
        if not getattr(find_spec(tracker.name), "origin", None):
            raise InputError(f"tracking: {title} needs its client. Run `pip install 'verigrad[{tracker.name}]'`.")
        local = re.sub(r"^(?:sqlite:///|file:(?://)?)", "", _place_of(tracker))
        if "://" in local:
            continue
        path = Path(local).resolve()
        for each in (path, *path.parents):
            if each in (folder.path.resolve(), _INPUTS.resolve()) or RunFolder(each).is_run():
                raise InputError(f"tracking: {title} would write in {each}, which DVC tracks. Choose another place.")


class Tracking:
    """Does nothing for a pipeline without `tracking`. The caller holds the folder's lock."""

    def __init__(self, plan: Plan, folder: RunFolder) -> None:
        check_trackers(plan, folder)
        self._plan, self._folder = plan, folder
        self._state = folder.work / "tracking"
        self._deliveries: list[Delivery] = []
        self._id = ""
        # The last round that was handed on.
        self._last = -1

    def catch_up(self) -> None:
        """Hand on all the rounds that the folder holds."""
        if self._plan.config.tracking:
            self.update(read_curves(self._folder, self._plan.kind))

    def update(self, curves: Sequence[Row]) -> None:
        """Hand on the new rounds of these, which are stored and begin with round 0. This does not wait."""
        trackers = self._plan.config.tracking
        if not trackers:
            return
        self._id = self._id or self._earlier_id(curves) or secrets.token_hex(4)
        # First, so that the id is kept if any tracker has heard of it.
        write_json(self._record, {"id": self._id, "round": curves[-1]["round"], "figures": _hash_of(curves[-1])})
        self._deliveries = self._deliveries or list(map(self._start, trackers))
        steps = [Step(row["round"], self._time_of(row["round"]), _figures(row)) for row in curves[self._last + 1 :]]
        self._last = curves[-1]["round"]
        for delivery in self._deliveries:
            delivery.add(steps)

    def close(self) -> None:
        """Say how the run stands, with any scores on the hold-out, and wait a little for the trackers."""
        deliveries, self._deliveries, self._last = self._deliveries, [], -1
        if not deliveries:
            return
        closing = Closing("failed", None)
        with suppress(InputError):
            closing = self._closing()
        deadline = time.monotonic() + (_HURRIED_SECONDS if closing.status == "interrupted" else _LAST_SECONDS)
        for delivery in deliveries:
            delivery.finish(closing)
        for delivery in deliveries:
            delivery.wait_until(deadline)

    def _closing(self) -> Closing:
        from verigrad.report.run_reports import holdout_figures

        summary = read_json(self._folder.summary)
        if summary["status"] != "completed":
            return Closing(summary["status"], None)
        scores = holdout_figures(self._plan.kind.view, read_results(self._folder))
        figures = _figures({f"holdout/{name}": score for name, score in scores.items()})
        return Closing("completed", Step(summary["rounds"], time.time(), figures))

    @property
    def _record(self) -> Path:
        # By key, since DVC sets the rounds of other settings aside, and may bring them back.
        return self._state / f"{self._plan.key('train')}.json"

    def _earlier_id(self, curves: Sequence[Row]) -> str | None:
        """The id that the trackers know these rounds by. Rounds that were trained anew are another run."""
        with suppress(DamagedError):
            record = read_json(self._record)
            if record["round"] < len(curves) and record["figures"] == _hash_of(curves[record["round"]]):
                return str(record["id"])
        return None

    def _start(self, tracker: Tracker) -> Delivery:
        place = _place_of(tracker)
        if str(_HOME.resolve()) in place and not (_HOME / ".gitignore").exists():
            write_text(_HOME / ".gitignore", "*\n")
        given = tracker.run_name or (tracker.name == "wandb" and os.environ.get("WANDB_NAME"))
        run = TrackedRun(tracker.name, self._id, given or self._name, tracker.project, place, self._settings)
        return Delivery(run, self._state / f"{tracker.name}.lock")

    @property
    def _name(self) -> str:
        """The folder's, with as many of those around it as tell a comparison's runs or a line's generations apart."""
        path, data = self._folder.path.resolve(), Path("data").resolve()
        return "/".join(path.relative_to(data).parts[1:] if path.is_relative_to(data) else ()) or path.name

    @property
    def _settings(self) -> dict[str, Any]:
        settings = flatten({"pipeline": self._plan.name, **self._plan.config.model_dump(mode="json")})
        return {_plain(key): redact(value) if isinstance(value, str) else value for key, value in settings.items()}

    def _time_of(self, number: int) -> float:
        return self._folder.round_table("metrics" if number else "evaluation", number).stat().st_mtime


def _place_of(tracker: Tracker) -> str:
    """MLflow's URI, or the folder of another's files: from the pipeline, the client's own variable or the default."""
    if tracker.name == "mlflow":
        return tracker.uri or os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{_HOME.resolve()}/mlflow.db"
    default = (os.environ.get("WANDB_DIR") or _HOME) if tracker.name == "wandb" else _HOME / "tensorboard"
    return str(Path(tracker.folder or default).resolve())


def _figures(row: Row) -> dict[str, float]:
    """A row's numbers, under names that every tracker takes."""
    numbers = {name: value for name, value in row.items() if isinstance(value, int | float) and name != "round"}
    return {_plain(name): float(value) for name, value in (numbers | logged_figures(row)).items()}


def _hash_of(row: Row) -> str:
    return digest(_figures(row))


def _plain(name: str) -> str:
    """A name that has to be changed gains a hash, so that no two become one."""
    if len(name) <= _LONGEST_NAME and _PLAIN_NAME.fullmatch(name):
        return name
    parts = (re.sub(r"[^\w-]+", "_", part) for part in name[:_LONGEST_NAME].split("/") if part)
    return f"{'/'.join(parts)}-{digest(name)[:4]}"
