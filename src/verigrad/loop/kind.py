"""What a plan, the loop and the reports ask of a kind of pipeline. text/ and control/ each answer it.

A kind is made whenever a pipeline is read, so it imports the libraries that train only in the methods that need them.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import pyarrow as pa

from verigrad.config.schema import Pipeline
from verigrad.loop.runtime import Runtime, Stages
from verigrad.report.comparison_view import ComparisonView
from verigrad.report.view import View
from verigrad.store.run_folder import RunFolder
from verigrad.types import Finding, Row

# The hashes of files, by the section that names them and then by name.
Inputs = dict[str, dict[str, str]]
# By dotted key, the reason for each value that was fitted to the tasks and the machine.
Fitted = dict[str, str]

_STOP_MESSAGES = {
    "rounds": "All {rounds} rounds ran.",
    "samples": "Stopped after round {rounds}: the budget of samples is spent.",
    "plateau": "Stopped after round {rounds}: validation {score} has reached a plateau.",
}


class Kind(ABC):
    """Bound to one pipeline. A method that takes a `runtime` is given one that `start` made."""

    # What the validation score measures.
    measure: str
    # The packages whose versions are recorded with a result.
    packages: Sequence[str]
    # For each step, the arguments of `model_dump` that pick its settings.
    sections: ClassVar[dict[str, dict[str, Any]]]
    # Whether the code in problems/ and envs/ draws and judges the tasks.
    uses_task_code = False
    # Whether the filter stage depends on what earlier rounds have trained.
    filter_reads_weights = False

    def __init__(self, config: Pipeline) -> None:
        self.config = config

    # What a plan asks. A step is "tasks", "holdout" or "train".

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

    def pin(self) -> tuple[Pipeline, str | None]:
        """Return the settings with the exact model and sampler, and a hash of the weights that training starts from."""
        return self.config, None

    def fit(self, fixed: Sequence[str]) -> tuple[Pipeline, Fitted]:
        """Return the settings with defaults that suit the tasks and the machine, but for the `fixed` sections."""
        return self.config, {}

    def changed_weights(self, parent: str | None) -> str | None:
        """Name the model or the starting adapter, if it is no longer the one that was pinned."""
        return None

    @abstractmethod
    def lineage(self, folder: RunFolder, rounds: int, parent: str | None) -> dict[str, Any]:
        """The `parent` and the `data` of the policy as it was after `rounds`."""

    # What a run and its reports ask.

    @property
    @abstractmethod
    def view(self) -> View[Any]: ...

    @property
    @abstractmethod
    def comparison_view(self) -> ComparisonView: ...

    @abstractmethod
    def rescore(self, stages: Stages, policy: Path, split: str, overrides: Sequence[str]) -> dict[str, Any]:
        """Score a stored policy that was trained under these settings, as `verigrad evaluate` prints it."""

    @property
    @abstractmethod
    def stages(self) -> Stages:
        """The eight stages as plain functions."""

    @abstractmethod
    def draw_split(self, name: str) -> pa.Table:
        """The solved examples, the validation tasks or the hold-out."""

    def prompts_of(self, tasks: pa.Table) -> set[tuple[str, str | None]]:
        """What must not be both trained on and held back: each question, with the conversation that it ends."""
        return set()

    @abstractmethod
    def start(self, folder: RunFolder, stages: Stages, *, read_only: bool = False) -> Runtime: ...

    @abstractmethod
    def check(self, stages: Stages) -> Iterator[Finding]:
        """The findings of `verigrad check`."""

    def check_before_training(self, runtime: Any) -> list[Finding]:
        """Raises if the run's scores would mean nothing."""
        return []

    def check_after_training(self, runtime: Any, folder: RunFolder, metrics: Sequence[Row]) -> list[Finding]:
        """What the diagnosis will need to have measured with the last policy."""
        return []

    def check_lengths(self, runtime: Any, validation: pa.Table, holdout: pa.Table) -> list[Finding]:
        """Which of the tasks to be scored do not fit the model. Raises if those are most."""
        return []

    def answer_as_stored(self, runtime: Any, stored: pa.Table) -> None:  # noqa: B027 - a kind may have no tools
        """For a replay: have what these episodes were told stand in for the tools, which may have side effects."""

    @abstractmethod
    def round_metrics(self, phase: str | None, drawn: Mapping[str, pa.Table], batch: pa.Table) -> Row:
        """The figures of a round's samples. `budget_used` is this round's part of it."""

    @abstractmethod
    def validation_figures(self, answers: Sequence[Row]) -> Row:
        """A validation's columns of the metrics table."""

    @abstractmethod
    def progress_figures(self, metrics: Row) -> Iterator[str]:
        """What the log says of a round."""

    def warn_of_losses(self, metrics: Row) -> None:  # noqa: B027 - a kind may have nothing to warn of
        """Log what a round sampled and could not use."""

    def lack_of_signal(self, phase: str | None, earlier: Sequence[Row], own: Sequence[Row]) -> str | None:
        """Why a phase should end early, from the metrics of the rounds before it and of its own."""
        return None

    def stop_message(self, reason: str, rounds: int) -> str:
        return _STOP_MESSAGES[reason].format(rounds=rounds, score=self.measure)

    @abstractmethod
    def score_holdout(self, runtime: Any, round_number: int, tasks: pa.Table, policy_name: str) -> pa.Table: ...

    @property
    def scores_further(self) -> bool:
        """Whether the first and the last policy answer more than the hold-out."""
        return False

    def further_answers(self, runtime: Any, round_number: int, holdout: pa.Table, policy_name: str) -> pa.Table:
        raise NotImplementedError

    @abstractmethod
    def results(self, folder: RunFolder, baseline: Sequence[Row], policies: Mapping[str, list[Row]]) -> Row:
        """The scores and the diagnosis for summary.json, from each policy's answers to the hold-out."""
