"""Find the files behind a source's name: a file, a data set's folder, or a data set on the Hugging Face Hub."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from verigrad.envs.formats.any_file import SUFFIXES
from verigrad.envs.formats.limits import checked_size
from verigrad.problems import FAMILIES, gym
from verigrad.store.files import read_json
from verigrad.util.errors import InputError, nearest
from verigrad.util.hashing import digest, hash_file

_DATA_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet", ".arrow", ".xlsx", *SUFFIXES)


class DataFile(NamedTuple):
    path: Path
    # As the data set names it.
    split: str | None = None
    sheet: str | None = None
    # What it is a copy of, which is the name to give in messages.
    original: Path | None = None


def locate(name: str, subset: str | None) -> list[DataFile]:
    """Find a source's files. The `datasets` library gives only their names, as its readers would turn 007 into 7."""
    if os.path.isfile(name):  # noqa: PTH113 - Path.is_file raises on a name that is too long for a file
        files = [DataFile(Path(name), sheet=subset)]
    else:
        files = _files_in(Path(name) if os.path.isdir(name) else _download(name), name, subset)  # noqa: PTH112
    # Before anything hashes or copies them.
    for file in files:
        checked_size(file.path)
    return files


def pin_files(files: Sequence[DataFile]) -> str:
    try:
        return digest([(file.split, hash_file(file.path).hex()) for file in files])
    except OSError as error:
        raise InputError(f"{error.filename}: cannot be read: {error.strerror}.") from error


def _download(name: str) -> Path:
    is_on_hub = re.fullmatch(r"[\w.-]{1,96}/[\w.-]{1,96}", name) and not name.lower().endswith(_DATA_SUFFIXES)
    if not is_on_hub or Path(name).parent.is_dir():
        hint = f" Did you mean '{nearest(name, FAMILIES)}'?" if name.isalpha() else ""
        if name.endswith(".py"):
            hint = f" Name its function too, as in {name}:generate."
        elif re.match("reasoning.?gym", name, re.IGNORECASE):
            hint = f" A generator is named as in {gym.PREFIX}basic_arithmetic."
        raise InputError(f"{name}: there is no such file, folder or task family.{hint}")

    from huggingface_hub import snapshot_download

    try:
        wanted = ["README.md", *(f"*{suffix}" for suffix in _DATA_SUFFIXES)]
        return Path(snapshot_download(name, repo_type="dataset", allow_patterns=wanted))
    except Exception as error:
        raise InputError(
            f"{name}: is not a file or folder, and the Hugging Face Hub gave no such data set "
            f"({type(error).__name__}). Check the spelling and the connection, or download it and give its path."
        ) from error


def _files_in(folder: Path, name: str, subset: str | None) -> list[DataFile]:
    try:
        if (folder / "dataset_dict.json").is_file():
            splits = json.loads((folder / "dataset_dict.json").read_bytes())["splits"]
            return [DataFile(path, split) for split in splits for path in _saved_shards(folder / split)]
        if (folder / "state.json").is_file():
            return [DataFile(path) for path in _saved_shards(folder)]

        from datasets import load_dataset_builder

        by_split = load_dataset_builder(str(folder.absolute()), subset).config.data_files
    except Exception as error:
        cause = " ".join(str(error).partition("Example of usage")[0].split())
        hint = " Choose with `subset:` or --subset." if "config" in cause.lower() else ""
        raise InputError(f"{name}: is not a readable data set: {cause}{hint}") from error
    return [DataFile(Path(path), str(split)) for split, paths in by_split.items() for path in paths]


def _saved_shards(folder: Path) -> list[Path]:
    return [folder / shard["filename"] for shard in json.loads((folder / "state.json").read_bytes())["_data_files"]]


class Snapshot:
    """A generation's own copy of its task files, with what its line knew of them. `tasks.snapshot` names it."""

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
