"""What a run's reports are made of, and what they ask of a kind. text/view.py and control/view.py each answer it."""

import base64
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, Literal, NamedTuple, TypeVar

from verigrad.config.schema import Pipeline
from verigrad.store.files import read_json
from verigrad.store.run_folder import RunFolder
from verigrad.types import Row
from verigrad.util.terminal import printable

# What summary.json holds, or a part of it.
Summary = dict[str, Any]
# What a comparison's full_results.json holds, or a part of it.
Results = dict[str, Any]
# A table for people to read. Each row has its cells by heading.
Rows = list[dict[str, str]]
ImageFormat = Literal["svg", "png"]
_Config = TypeVar("_Config", bound=Pipeline, covariant=True)


class Curve(NamedTuple):
    """A plot of some metrics by round."""

    title: str
    caption: str
    # Legend labels, by column of the metrics table.
    series: dict[str, str]
    is_share: bool = False


class Plot(NamedTuple):
    title: str
    caption: str
    data_url: str

    @property
    def markdown(self) -> str:
        title = escape(self.title)
        return f"### {title}\n\n{escape(self.caption)}\n\n![{title}]({self.data_url})"


class ComparisonPlot(NamedTuple):
    file_name: str
    title: str
    png: bytes

    @property
    def data_url(self) -> str:
        return as_data_url(self.png, "png")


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
    """A completed run in sentences and rows, shared by the page, the terminal, DVC and the Prefect UI."""

    conclusion: str
    # On the hold-out, before and after. The label of a row that is part of another is indented.
    scores: Rows
    # The hold-out scores by which DVC compares experiments.
    headline_scores: Mapping[str, float | None]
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
    # The curves that do not depend on the algorithm, the main one first.
    curves: Sequence[Curve]

    def __init__(self, config: _Config) -> None:
        self.config = config

    def reward_curves(self, metrics: Sequence[Row]) -> list[Curve]:
        """One for each reward, where the kind has several."""
        return []

    @abstractmethod
    def account(self, summary: Summary) -> Account: ...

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


def percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.1%}"


def policy_headings(summary: Summary) -> dict[str, str]:
    """The heading of each scored policy's column. The best checkpoint has one only if it is not the last."""
    headings = {"baseline": "Before", "final": "After"}
    if summary["best"]["round"] != summary["rounds"]:
        headings["best"] = f"Best (round {summary['best']['round']})"
    if summary["ema"]:
        headings["ema"] = "Averaged"
    return headings


def best_checkpoint(summary: Summary) -> str:
    number = summary["best"]["round"]
    if number == summary["rounds"]:
        return "The last checkpoint is also the best on validation."
    if number == 0:
        return "No checkpoint matched the starting policy on validation."
    return f"The best checkpoint on validation is that of round {number}."


def name_of(generation: int) -> str:
    return f"generation {generation}" if generation else "the starting policy"


def escape(text: object) -> str:
    """On one line, with control characters spelt out, and a backslash before whatever could begin markup or a link."""
    line = printable(" ".join(str(text).split()))
    return re.sub(r"([\\`*_\[\]<>|~&#!$]|:(?=//)|(?<=www)\.|@)", r"\\\1", line)


def fenced(text: str) -> str:
    """In a code block whose fence is longer than any inside it."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    shown = re.sub(r"[^\n\t]+", lambda run: printable(run[0]), text)
    return f"{fence}\n{shown}\n{fence}"


def table(rows: Sequence[Mapping[str, str]]) -> str:
    lines = [list(map(escape, rows[0])), ["---"] * len(rows[0])]
    lines += [list(map(escape, row.values())) for row in rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def as_data_url(image: bytes, form: ImageFormat) -> str:
    return f"data:image/{'svg+xml' if form == 'svg' else form};base64,{base64.b64encode(image).decode()}"
