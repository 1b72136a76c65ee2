"""A generation's own copy of its task files, with what its line knew of them. `tasks.snapshot` names its folder."""

from pathlib import Path

import numpy as np

from verigrad.envs.sources.locate import DataFile, locate, pin_files
from verigrad.store.files import read_json
from verigrad.util.errors import InputError


class Snapshot:
    def __init__(self, path: Path | str) -> None:
        self.path = Path(path)
        self.index = self.path / "files.json"
        self.examples = self.path / "examples.parquet"
        # A hash of each row, answer and all.
        self.rows = self.path / "rows.npy"
        # The keys of the questions that are new or changed, and of those that the line has trained on.
        self.new = self.path / "new.npy"
        self.trained = self.path / "trained.npy"

    def files(self, name: str, subset: str | None) -> list[DataFile]:
        """The copies of what `locate` found for that name."""
        for source in read_json(self.index)["sources"]:
            if (source["name"], source["subset"]) == (name, subset):
                return [
                    DataFile(self.path / file["copy"], file["split"], file["sheet"], Path(file["original"]))
                    for file in source["files"]
                ]
        raise InputError(f"{self.index}: has no copy of {name}.")

    def pin(self) -> str:
        """A hash of all that decides a run's tasks, apart from the copies."""
        return pin_files([DataFile(path) for path in (self.examples, self.new, self.trained)])


def locate_in(snapshot: str | None, name: str, subset: str | None) -> list[DataFile]:
    return Snapshot(snapshot).files(name, subset) if snapshot else locate(name, subset)


def read_keys(path: Path) -> np.ndarray:
    try:
        return np.asarray(np.load(path, allow_pickle=False), np.uint64)
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"{path}: is missing or damaged. Try `dvc checkout`.") from error
