"""A run's report in the Prefect UI. Each pipeline keeps its keys, so the Artifacts page lists its history."""

import logging
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import httpx
from matplotlib.ticker import MaxNLocator, PercentFormatter
from prefect.artifacts import Artifact, MarkdownArtifact, ProgressArtifact, TableArtifact
from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.client.schemas.actions import ArtifactCreate, ArtifactUpdate
from prefect.client.schemas.filters import ArtifactFilter
from prefect.exceptions import ObjectNotFound
from prefect.runtime import flow_run
from prefect.settings import PREFECT_CLIENT_MAX_RETRIES, temporary_settings

from verigrad.experiments.continual.line import Event, history_rows
from verigrad.experiments.launch import Launch
from verigrad.loop.job import Watcher
from verigrad.loop.summary import read_curves
from verigrad.report import run_reports
from verigrad.report.plots import as_url, draw_curves, new_axes
from verigrad.report.view import Plot, Table, View, escape, name_of, read_results
from verigrad.types import Row
from verigrad.util.hashing import digest

logger = logging.getLogger("verigrad.flows")

# Drawing takes most of a second, so a long run's curves are brought up to date only so often.
_REDRAW_SECONDS = 60
_HURRIED_SECONDS = 5
_MARKERS = {"promoted": ("^", "#15703a"), "undecided": ("o", "#c2570c"), "refused": ("x", "#b91c1c")}


class Artifacts(AbstractContextManager["Artifacts"]):
    """Shows progress while a run goes on, and how it ended on leaving. A server that is down never fails the run."""

    def __init__(self, pipeline: str) -> None:
        self._prefix = key_prefix(pipeline)
        self._launch: Launch | None = None
        self._drawn_at = time.monotonic()
        self._reached_server = True

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        launch = self._launch
        # A cancelled run is killed after 30 seconds, so only a completed one waits long for the server.
        with self._client(retries=2 if error else None) as client:
            if error:
                account = run_reports.stopped(error, (launch.plan.config, launch.folder) if launch else None)
                self._show(client, "summary", MarkdownArtifact(markdown=account, description="What happened"))
            elif launch:
                events = launch.history.events() if launch.history else []
                self._show_line(client, events)
                if skip := launch.skip:
                    account = f"**{escape(skip.message)}**\n\nThe incumbent is still {name_of(skip.incumbent_after)}."
                    self._show(client, "summary", MarkdownArtifact(markdown=account, description="Skipped"))
                else:
                    self._show_results(client, launch, events[-1].message if events else "")

    def watch(self, launch: Launch) -> Watcher:
        """Give the function that shows each round. Call it once the run has its folder."""
        self._launch = launch
        return lambda metrics: self._show_round(launch.plan.kind.view, metrics)

    def _show_round(self, view: View[Any], metrics: Sequence[Row]) -> None:
        progress = 100 * (metrics[-1]["round"] / view.config.total_rounds)
        with self._client(retries=0) as client:
            line = run_reports.progress_line(view, metrics)
            self._show(client, "progress", ProgressArtifact(progress=progress, description=line))
            if time.monotonic() - self._drawn_at > _REDRAW_SECONDS:
                self._show_curves(client, view, metrics)

    def _show_results(self, client: SyncPrefectClient, launch: Launch, outcome: str) -> None:
        folder = launch.folder
        view = launch.plan.kind.view
        results = read_results(folder)
        metrics = read_curves(folder, launch.plan.kind)
        line = run_reports.progress_line(view, metrics)
        self._show(client, "progress", ProgressArtifact(progress=100, description=line))
        self._show_curves(client, view, metrics)
        card = view.card(folder, results)
        self._show(client, card.key, MarkdownArtifact(markdown=card.markdown, description=card.description))
        account = view.account(results)
        scores = [{heading: cell.strip() for heading, cell in row.items()} for row in account.scores]
        tables = {"evaluation": Table("Hold-out scores, with 95% intervals", scores), **account.tables}
        for key, table in tables.items():
            self._show(client, key, TableArtifact(table=table.rows, description=table.description))
        summary = run_reports.summary(view.config, folder, results, account, outcome)
        self._show(client, "summary", MarkdownArtifact(markdown=summary, description=outcome or account.conclusion))

    def _show_line(self, client: SyncPrefectClient, events: Sequence[Event]) -> None:
        if rows := history_rows(events[::-1]):
            about = (
                "Every generation, the latest first. Counts go from the incumbent's right answers to the candidate's"
            )
            self._show(client, "history", TableArtifact(table=rows, description=about))
        if plot := _draw_line(events):
            about = "Hold-out accuracy by generation"
            self._show(client, "line", MarkdownArtifact(markdown=plot.markdown, description=about))

    def _show_curves(self, client: SyncPrefectClient, view: View[Any], metrics: Sequence[Row]) -> None:
        self._drawn_at = time.monotonic()
        curves = "\n\n".join(plot.markdown for plot in draw_curves(view, metrics, "png"))
        self._show(client, "curves", MarkdownArtifact(markdown=curves, description="Training curves"))

    def _show(self, client: SyncPrefectClient, part: str, artifact: Artifact) -> None:
        """Create the run's artifact under this key, or update it in place."""
        content: dict[str, Any] = {"data": artifact.format(), "description": artifact.description}
        key = f"{self._prefix}-{part}"
        # Asked each time, since a request that timed out may still have created it.
        wanted = ArtifactFilter.model_validate({"key": {"any_": [key]}, "flow_run_id": {"any_": [flow_run.id]}})
        if found := client.read_artifacts(artifact_filter=wanted, limit=1):
            client.update_artifact(found[0].id, ArtifactUpdate(**content))
        else:
            client.create_artifact(ArtifactCreate(key=key, type=artifact.type, flow_run_id=flow_run.id, **content))

    @contextmanager
    def _client(self, *, retries: int | None) -> Iterator[SyncPrefectClient]:
        """A client whose failures are only logged. Prefect's own retries for a minute, which would stall each round."""
        try:
            if retries is not None:
                with (
                    temporary_settings({PREFECT_CLIENT_MAX_RETRIES: retries}),
                    get_client({"timeout": _HURRIED_SECONDS}, sync_client=True) as client,
                ):
                    yield client
            else:
                yield get_client(sync_client=True)
        except (httpx.HTTPError, ObjectNotFound) as error:
            if self._reached_server:
                logger.warning("The Prefect server did not take a report (%s). The run goes on.", type(error).__name__)
            self._reached_server = False
        else:
            self._reached_server = True


def _draw_line(events: Sequence[Event]) -> Plot | None:
    """Plot hold-out accuracy by generation. There is no plot until a generation has been tested."""
    scored = [(event, event.holdout) for event in events if event.holdout and event.outcome in _MARKERS]
    if not scored:
        return None
    axes = new_axes(7.2, 3.6)
    numbers = [event.generation for event, _ in scored]
    starting = [(counts.starting or 0) / counts.tasks for _, counts in scored]
    in_service = [
        (counts.candidate if event.outcome == "promoted" else counts.incumbent) / counts.tasks
        for event, counts in scored
    ]
    axes.plot(numbers, starting, color="#6b7280", ls=":", marker=".", label="starting policy")
    axes.plot(numbers, in_service, color="#2563a8", marker=".", label="incumbent afterwards")
    for outcome, (marker, colour) in _MARKERS.items():
        points = [(e.generation, counts.candidate / counts.tasks) for e, counts in scored if e.outcome == outcome]
        if points:
            style: dict[str, Any] = {"marker": marker, "color": colour, "fillstyle": "none", "ls": ""}
            axes.plot(*zip(*points, strict=True), label=f"candidate, {outcome}", **style)
    axes.set(
        xlabel="generation", ylabel="hold-out accuracy", ylim=(-0.03, 1.03), xlim=(numbers[0] - 0.5, numbers[-1] + 0.5)
    )
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    caption = (
        f"At each generation, all three policies answered the same hold-out tasks: {scored[0][1].tasks:,} at first, "
        f"and {scored[-1][1].tasks:,} now. Those change with the files, so read the gaps between the policies."
    )
    return Plot("The line", caption, as_url(axes, "png"))


def key_prefix(pipeline: str) -> str:
    """A pipeline's name in the letters, digits and dashes that Prefect allows. A hash keeps `a_b` apart from `a-b`."""
    allowed = re.sub("[^a-z0-9-]", "-", pipeline.lower())
    return allowed if allowed == pipeline else f"{allowed}-{digest(pipeline)[:4]}"
