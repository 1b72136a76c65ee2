"""What a plan asks of its kind: which settings each step depends on, and how to pin what they name."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

from verigrad.config.schema import Pipeline
from verigrad.store.run_folder import RunFolder

_Config = TypeVar("_Config", bound=Pipeline, covariant=True)
# The hashes of files, by the section that names them and then by name.
Inputs = dict[str, dict[str, str]]


class Planner(ABC, Generic[_Config]):
    """A step is "tasks", "holdout" or "train". The defaults suit a kind that loads no model and draws no tasks."""

    def __init__(self, config: _Config) -> None:
        self.config = config

    @property
    @abstractmethod
    def packages(self) -> Sequence[str]:
        """The packages whose versions are recorded with a result."""

    @property
    def task_code(self) -> str | None:
        """A hash of the code that draws and judges the tasks."""
        return None

    @property
    def sources(self) -> list[str]:
        """The names of the sources of tasks."""
        return []

    @abstractmethod
    def settings(self, step: str) -> dict[str, Any]:
        """The settings that a step depends on, as JSON."""

    @abstractmethod
    def derived(self, step: str) -> dict[str, Any]:
        """The values that a step depends on and that follow from other settings."""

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
