"""What the reports ask of a kind of pipeline. text/view.py and control/view.py each answer it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from verigrad.config.schema import Pipeline
from verigrad.report.wording import Rows, Summary
from verigrad.store.files import read_json
from verigrad.store.run_folder import RunFolder
from verigrad.types import Row

_Config = TypeVar("_Config", bound=Pipeline, covariant=True)


class Curve(NamedTuple):
    """A plot of some metrics by round."""

    title: str
    caption: str
    # Legend labels, by column of the metrics table.
    series: dict[str, str]
    is_share: bool = False


class Table(NamedTuple):
    # For the Prefect UI.
    description: str
    rows: Rows


class Card(NamedTuple):
    """Markdown for the Prefect UI."""

    key: str
    description: str
    markdown: str


class Account(NamedTuple):
    """A completed run in sentences and rows, shared by the page, the terminal and the Prefect UI."""

    conclusion: str
    # On the hold-out, before and after. The label of a row that is part of another is indented.
    scores: Rows
    # What the gain is made of.
    breakdown: str = ""
    promotion: str = ""
    phases: Sequence[str] = ()
    # Further scores, by the end of their keys in the Prefect UI, and what to know when reading them.
    tables: Mapping[str, Table] = {}
    remarks: Sequence[str] = ()


class RolloutFilter(NamedTuple):
    """Which rollouts `verigrad inspect` shows. What is empty rules nothing out."""

    rounds: Sequence[int]
    families: Sequence[str]
    verdicts: Sequence[str]
    limit: int | None


class View(ABC, Generic[_Config]):
    # The template of report.html, from the package's root. It extends report/frame.html.jinja.
    template: str
    # What the trained weights are called.
    product: str
    # The column of the metrics that progress is told by, and how its values are written.
    validation_score: str
    format_score: Callable[[float], str]

    def __init__(self, config: _Config) -> None:
        self.config = config

    @abstractmethod
    def curves(self) -> Sequence[Curve]:
        """The curves that do not depend on the algorithm, the main one first."""

    @abstractmethod
    def account(self, summary: Summary) -> Account: ...

    @abstractmethod
    def headline_scores(self, summary: Summary) -> Mapping[str, float | None]:
        """The hold-out scores by which DVC compares experiments."""

    @abstractmethod
    def page_context(self, folder: RunFolder, summary: Summary, metrics: Sequence[Row]) -> dict[str, Any]:
        """What only this kind's template needs. `metrics` begins with a row for round 0."""

    @abstractmethod
    def card(self, folder: RunFolder, summary: Summary) -> Card:
        """What the Prefect UI shows of a completed run beside its scores and curves."""

    @abstractmethod
    def print_rollouts(self, folder: RunFolder, wanted: RolloutFilter, *, as_json: bool) -> None: ...


def read_results(folder: RunFolder) -> Summary:
    """A completed run's summary, with its timings and its promotion test."""
    promotion = read_json(folder.promotion) if folder.promotion.exists() else None
    return read_json(folder.summary) | read_json(folder.timing_of(folder.trained)) | {"promotion": promotion}
