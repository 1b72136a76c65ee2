"""What a plan asks of its kind: which settings each step depends on, and how to pin what they name."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, Generic, TypeVar

from verigrad.config.pipelines_file import PipelinesFile
from verigrad.config.schema import Pipeline
from verigrad.config.yaml_document import KeyPath
from verigrad.store.run_folder import RunFolder
from verigrad.util.errors import InputError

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
