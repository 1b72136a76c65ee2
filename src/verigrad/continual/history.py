"""A pipeline's line of generations: which were promoted, and which is the incumbent."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from verigrad.errors import InputError
from verigrad.policy.locate import pin_adapter
from verigrad.store.files import holding, numbered_files, read_json, write_json
from verigrad.store.run_folder import RunFolder

_WAIT_SECONDS = 30


class Event(BaseModel):
    time: str
    generation: int
    outcome: Literal["promoted", "refused", "abandoned", "rolled back"]
    # Generation 0 is the policy that the pipeline itself starts from.
    incumbent_after: int
    message: str
    parent: int | None = None
    # From the line's folder.
    adapter: str | None = None
    weights: str | None = None
    holdout_accuracy: float | None = None
    commit: str | None = None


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
        except (KeyError, TypeError, ValidationError) as error:
            raise InputError(f"{self._file}: is not a history that verigrad wrote. Restore it from git.") from error

    def incumbent(self) -> int:
        return events[-1].incumbent_after if (events := self.events()) else 0

    def next_generation(self) -> int:
        return max((event.generation for event in self.events()), default=0) + 1

    def folder_of(self, generation: int) -> RunFolder:
        return RunFolder(self.path / f"{generation:04d}")

    def adapter_of(self, generation: int) -> Path:
        """Of a promoted generation, whose files must still be the ones that passed the test."""
        event = self._promotion_of(generation)
        folder = self.path / str(event.adapter)
        if not folder.is_dir():
            raise InputError(f"{folder}: the adapter of generation {generation} is missing. Try `dvc pull`.")
        if pin_adapter(folder) != event.weights:
            raise InputError(f"{folder}: has changed since generation {generation} was promoted. Try `dvc checkout`.")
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
            yield
            self._point_at_incumbent()

    def add(self, **fields: Any) -> Event:
        """Call it while `editing`."""
        event = Event(time=datetime.now(UTC).isoformat(timespec="seconds"), **fields)
        write_json(self._file, {"events": [past.model_dump() for past in (*self.events(), event)]})
        return event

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
                self.adapter_of(target)
            message = f"The incumbent is now {name_of(target)}, in place of {name_of(incumbent)}."
            return self.add(generation=incumbent, outcome="rolled back", incumbent_after=target, message=message)

    def _point_at_incumbent(self) -> None:
        if not (incumbent := self.incumbent()):
            self.promoted.unlink(missing_ok=True)
            return
        link = self.promoted.with_name(".promoted.partial")
        link.unlink(missing_ok=True)
        link.symlink_to(str(self._promotion_of(incumbent).adapter))
        link.replace(self.promoted)

    def spent_before(self, generation: int) -> set[str]:
        """The ids of tasks that an earlier choice was made by. They outlast a generation's deleted folder."""
        files = numbered_files(self.path / "spent")
        return {task for number, path in files.items() if number < generation for task in read_json(path)["tasks"]}

    def spend(self, generation: int, tasks: set[str]) -> None:
        write_json(self.path / "spent" / f"{generation:07d}.json", {"tasks": sorted(tasks)})


def name_of(generation: int) -> str:
    return f"generation {generation}" if generation else "the starting policy"
