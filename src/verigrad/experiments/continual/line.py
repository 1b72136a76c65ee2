"""A pipeline's line of generations: which were promoted, and which is the incumbent."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal, get_args

from pydantic import BaseModel, ValidationError

from verigrad.experiments.continual.gate import Outcome
from verigrad.model.pinning import pin_adapter
from verigrad.report.view import Rows, name_of, percent
from verigrad.store.files import DamagedError, holding, read_json, write_json, write_text
from verigrad.store.run_folder import RunFolder
from verigrad.util.errors import InputError

logger = logging.getLogger(__name__)

_WAIT_SECONDS = 30


class Counts(BaseModel):
    """Right answers to the same tasks."""

    tasks: int
    incumbent: int
    candidate: int
    starting: int | None = None

    def __str__(self) -> str:
        return f"{self.incumbent:,} to {self.candidate:,} of {self.tasks:,}"


class Event(BaseModel):
    time: str
    generation: int
    outcome: Literal["promoted", "undecided", "refused", "skipped", "abandoned", "rolled back"]
    # Generation 0 is the policy that the pipeline itself starts from.
    incumbent_after: int
    message: str
    # The incumbent that it was tested against, the generation that it trained from, and the one that the next does.
    parent: int | None = None
    start: int | None = None
    next_start: int | None = None
    # From the line's folder.
    adapter: str | None = None
    weights: str | None = None
    test: Counts | None = None
    losses: list[str] = []
    # For each category or retention set on which an earlier incumbent did better than this one, that generation.
    record_holders: dict[str, int] = {}
    holdout: Counts | None = None
    holdout_accuracy: float | None = None
    commit: str | None = None
    # Hashes of the model with the adapter's settings, and of the rows with all the settings.
    origin: str | None = None
    basis: str | None = None

    def as_summary(self) -> dict[str, Any]:
        """What a run that was skipped gives in place of `summary.json`."""
        return {"status": self.outcome, "message": self.message}


class History:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.promoted = path / "promoted"
        self._file = path / "history.json"

    def events(self) -> list[Event]:
        if not self._file.exists():
            return []
        try:
            return [Event.model_validate(event) for event in read_json(self._file)["events"]]
        except (DamagedError, KeyError, TypeError, ValidationError) as error:
            raise InputError(f"{self._file}: is not a history that verigrad wrote. Restore it from git.") from error

    def refuse_lost_events(self) -> None:
        """A generation loses its working state once its outcome is entered. Deciding it again could undo a rollback."""
        known = self.next_generation() - 1
        for folder in map(RunFolder, sorted(self.path.glob("[0-9][0-9][0-9][0-9]*/"))):
            is_over = folder.promotion.exists() and not RunFolder(folder.mirror).finished_rounds()
            if is_over and folder.path.name.isdigit() and int(folder.path.name) > known:
                raise InputError(
                    f"{self._file}: has no outcome for {folder.path}, which has had one. "
                    "Restore the history from git, or move that folder away."
                )

    def incumbent(self) -> int:
        return events[-1].incumbent_after if (events := self.events()) else 0

    def next_generation(self) -> int:
        return max((event.generation for event in self.events()), default=0) + 1

    def folder_of(self, generation: int) -> RunFolder:
        return RunFolder(self.path / f"{generation:04d}")

    def earlier_runs(self) -> list[RunFolder]:
        """The folders of the generations that have an outcome and are still there, the latest first."""
        folders = map(self.folder_of, range(self.next_generation() - 1, 0, -1))
        return [folder for folder in folders if folder.path.is_dir()]

    def tested(self) -> list[Event]:
        return [event for event in self.events() if event.outcome in get_args(Outcome)]

    def record_holders(self, incumbent: int) -> dict[str, int]:
        """Those whose adapters are still there."""
        holders = self._promotion_of(incumbent).record_holders if incumbent else {}
        return {name: each for name, each in holders.items() if not each or self.folder_of(each).path.is_dir()}

    def start(self, origin: str) -> int:
        """The generation that the next one trains from. It is the incumbent, unless an undecided one can be used."""
        incumbent = self.incumbent()
        settled = [event for event in self.events() if event.outcome not in ("skipped", "abandoned")]
        if not settled or settled[-1].origin != origin or (start := settled[-1].next_start or 0) == incumbent:
            return incumbent
        try:
            self.adapter_of(start)
        except InputError as error:
            logger.warning("%s Training goes on from %s instead.", error, name_of(incumbent))
            return incumbent
        return start

    def adapter_of(self, generation: int) -> Path:
        """Of a tested generation, whose files must still be the ones that were tested."""
        (event,) = (event for event in self.tested() if event.generation == generation)
        folder = self.path / str(event.adapter)
        if not folder.is_dir():
            raise InputError(f"{folder}: the adapter of generation {generation} is missing. Try `dvc pull`.")
        if pin_adapter(folder) != event.weights:
            raise InputError(f"{folder}: has changed since generation {generation} was tested. Try `dvc checkout`.")
        return folder

    def _promotion_of(self, generation: int) -> Event:
        promoted = {event.generation: event for event in self.events() if event.outcome == "promoted"}
        if generation not in promoted:
            choices = ", ".join(map(str, [0, *promoted]))
            raise InputError(f"{self._file}: generation {generation} was never promoted. Choose from: {choices}.")
        return promoted[generation]

    def training(self) -> AbstractContextManager[None]:
        return holding(self.path / ".work" / "lock", f"{self.path}: another generation is being trained. Wait for it.")

    @contextmanager
    def editing(self) -> Iterator[None]:
        """A lock of its own, so that a rollback need not wait for a generation."""
        with holding(self.path / ".work" / "history.lock", f"{self._file}: is being changed.", _WAIT_SECONDS):
            self.refuse_lost_events()
            self._link(self.events())
            yield

    def add(self, **fields: Any) -> Event:
        """Call it while `editing`. Of skips in a row only the last is kept, or they would bury the rest."""
        event, events = Event(time=datetime.now(UTC).isoformat(timespec="seconds"), **fields), self.events()
        if events and events[-1].outcome == event.outcome == "skipped":
            events.pop()
        events.append(event)
        # The link goes first, so the history never names an incumbent that it lacks. `editing` undoes a kill between.
        self._link(events)
        write_json(self._file, {"events": [each.model_dump() for each in events]})
        return event

    def mend_link(self) -> None:
        """Where the line may be written to."""
        with suppress(InputError), self.editing():
            pass

    def skip(self, message: str) -> None:
        with self.editing():
            last = self.next_generation() - 1
            self.add(generation=last, outcome="skipped", incumbent_after=self.incumbent(), message=message)

    def keep_out_of_git(self) -> None:
        """DVC tells git to ignore a generation only once it has recorded it, and an unfinished one has weights too."""
        path = self.path / ".gitignore"
        lines = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
        if missing := [pattern for pattern in ("/.work/", "/[0-9]*/") if pattern not in lines]:
            write_text(path, "".join(f"{line}\n" for line in (*lines, *missing)))

    def roll_back(self, to: int | None) -> Event:
        """Make `to` the incumbent, or else the one that the incumbent replaced."""
        with self.editing():
            incumbent = self.incumbent()
            if to is None and not incumbent:
                raise InputError(f"{self._file}: no generation is promoted, so there is nothing to roll back.")
            target = self._promotion_of(incumbent).parent or 0 if to is None else to
            if target == incumbent:
                raise InputError(f"--to {to}: that generation is the incumbent already.")
            if target:
                self._promotion_of(target)
                self.adapter_of(target)
            message = f"The incumbent is now {name_of(target)}, in place of {name_of(incumbent)}."
            return self.add(generation=incumbent, outcome="rolled back", incumbent_after=target, message=message)

    def _link(self, events: Sequence[Event]) -> None:
        """Point `promoted` at the adapter of the incumbent after these events."""
        incumbent = events[-1].incumbent_after if events else 0
        adapters = {event.generation: str(event.adapter) for event in events if event.outcome == "promoted"}
        if self.promoted.exists() and not self.promoted.is_symlink():
            raise InputError(f"{self.promoted}: should be a link, which verigrad keeps. Move this out of its way.")
        if incumbent not in adapters:
            self.promoted.unlink(missing_ok=True)
        elif not (self.promoted.is_symlink() and self.promoted.readlink() == Path(adapters[incumbent])):
            link = self.promoted.with_name(".promoted.partial")
            link.unlink(missing_ok=True)
            link.symlink_to(adapters[incumbent])
            link.replace(self.promoted)


def history_rows(events: Sequence[Event]) -> Rows:
    """A row for each event, as `verigrad history` shows them."""
    return [
        {
            "Time (UTC)": event.time[:16].replace("T", " "),
            "Generation": "-" if event.outcome == "skipped" else str(event.generation),
            "From": "-" if event.parent is None else str(event.parent if event.start is None else event.start),
            "Outcome": event.outcome,
            "Test": str(event.test or "-"),
            "Hold-out": str(event.holdout or percent(event.holdout_accuracy)),
            "Incumbent": str(event.incumbent_after),
            "Why": _cause_of(event),
        }
        for event in events
    ]


def _cause_of(event: Event) -> str:
    if event.losses:
        return f"Worse on {'; '.join(event.losses)}."
    return event.message if event.outcome in ("skipped", "abandoned") else ""
