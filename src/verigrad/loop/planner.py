"""What a plan asks of its kind: the settings, files and code that each step depends on."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from typing import Any, ClassVar, Generic, TypeVar

from verigrad.config.pipelines_file import PipelinesFile
from verigrad.config.schema import Pipeline
from verigrad.config.yaml_document import KeyPath
from verigrad.store.run_folder import RunFolder
from verigrad.util.errors import InputError
from verigrad.util.hashing import digest
from verigrad.util.paths import PACKAGE

_Config = TypeVar("_Config", bound=Pipeline, covariant=True)
# The hashes of files, by the section that names them and then by name.
Inputs = dict[str, dict[str, str]]


class Planner(ABC, Generic[_Config]):
    """A step is "tasks", "holdout" or "train". The defaults suit a kind that loads no model and draws no tasks."""

    # For each step, the arguments of `model_dump` that pick its settings.
    sections: ClassVar[dict[str, dict[str, Any]]]
    # Whether the code in problems/ and envs/ draws and judges the tasks.
    uses_task_code = False

    def __init__(self, config: _Config) -> None:
        self.config = config

    @property
    @abstractmethod
    def packages(self) -> Sequence[str]:
        """The packages whose versions are recorded with a result."""

    @property
    def sources(self) -> list[str]:
        """The names of the sources of tasks."""
        return []

    def settings(self, step: str) -> dict[str, Any]:
        """The settings that a step depends on, as JSON, with the values that follow from them."""
        settings = self.config.model_dump(mode="json", **self.sections[step])
        return settings if step == "train" else settings | {"seed": self.config.evaluation_seed}

    @abstractmethod
    def pin_files(self) -> Inputs:
        """Hash the files that the settings name."""

    def pin(self) -> tuple[_Config, str | None]:
        """Return the settings with the exact model and sampler, and a hash of the weights that training starts from."""
        return self.config, None

    def changed_weights(self, parent: str | None) -> str | None:
        """Name the model or the starting adapter, if it is no longer the one that was pinned."""
        return None

    @abstractmethod
    def lineage(self, folder: RunFolder, rounds: int, parent: str | None) -> dict[str, Any]:
        """The `parent` and the `data` of the policy as it was after `rounds`."""


class UnpinnedError(InputError):
    """What a key names cannot be found or read."""

    def __init__(self, key: KeyPath, cause: str) -> None:
        super().__init__(cause)
        self.key = key


@contextmanager
def pinning(*key: str) -> Iterator[None]:
    """Blame this key for any bad input that the block finds."""
    try:
        yield
    except InputError as error:
        raise UnpinnedError(key, str(error)) from error


@contextmanager
def placing(pipelines: PipelinesFile, name: str, overrides: Sequence[str]) -> Iterator[None]:
    """Add the line or the `--set` at which the blamed key was written."""
    try:
        yield
    except UnpinnedError as error:
        raise InputError(f"{pipelines.place_of(name, overrides, error.key)}: {error}") from error


_FOR_TASKS = ("problems", "envs", "util/hashing.py")
# Any other code counts as the training's, so that a new or renamed folder is never missed.
_NOT_FOR_TRAINING = (*_FOR_TASKS, "cli", "orchestration", "report", "template", "util/terminal.py")


def task_code_version() -> str:
    """A hash of the task families and verifiers, which users edit without a new release."""
    return _hash_of(_FOR_TASKS)


def describe_code(packages: Iterable[str]) -> dict[str, Any]:
    return {
        "packages": {package: _version_of(package) for package in packages},
        "task_code": task_code_version(),
        "training_code": _hash_of((".",), _NOT_FOR_TRAINING),
    }


@functools.cache
def _version_of(package: str) -> str:
    return version(package)


@functools.cache
def _hash_of(parts: tuple[str, ...], without: tuple[str, ...] = ()) -> str:
    """Hash the source in these files and folders of the package. Each must hold some."""
    sources = sorted(path.relative_to(PACKAGE) for path in PACKAGE.rglob("*") if path.suffix in (".py", ".c"))
    files = []
    for part in parts:
        found = [path for path in sources if path.is_relative_to(part)]
        if not found:
            raise FileNotFoundError(f"{PACKAGE / part}: holds no source to hash.")
        files += [path for path in found if not any(map(path.is_relative_to, without))]
    return digest(*((PACKAGE / path).read_text(encoding="utf-8") for path in files))
