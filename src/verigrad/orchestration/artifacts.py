"""A run's report in the Prefect UI. Each pipeline keeps its keys, so the Artifacts page lists its history."""

import logging
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

import httpx
from prefect.artifacts import Artifact, MarkdownArtifact, ProgressArtifact, TableArtifact
from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.client.schemas.actions import ArtifactCreate, ArtifactUpdate
from prefect.client.schemas.filters import ArtifactFilter
from prefect.exceptions import ObjectNotFound
from prefect.runtime import flow_run
from prefect.settings import PREFECT_CLIENT_MAX_RETRIES, temporary_settings

from verigrad.experiments.launch import Launch
from verigrad.loop.curves import read_curves
from verigrad.loop.job import Watcher
from verigrad.loop.plan import Plan
from verigrad.report import cards, wording
from verigrad.report.stored import read_results
from verigrad.types import Row
from verigrad.util.hashing import digest

logger = logging.getLogger("verigrad.flows")

# Drawing takes most of a second, so a long run's curves are brought up to date only so often.
_REDRAW_SECONDS = 60
_HURRIED_SECONDS = 5


class Artifacts:
    """Shows progress while a run goes on, and how it ended on leaving. A server that is down never fails the run."""

    def __init__(self, pipeline: str) -> None:
        self._prefix = key_prefix(pipeline)
        self._launch: Launch | None = None
        self._drawn_at = time.monotonic()
        self._reached_server = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        # A cancelled run is killed after 30 seconds, so only a completed one waits long for the server.
        with self._client(retries=2 if error else None) as client:
            if error:
                account = cards.stopped(error, (self._launch.plan, self._launch.folder) if self._launch else None)
                self._show(client, "summary", MarkdownArtifact(markdown=account, description="What happened"))
            elif self._launch and (skip := self._launch.skip):
                self._show_line(client, self._launch)
                self._show(client, "summary", MarkdownArtifact(markdown=cards.skipped(skip), description="Skipped"))
            elif self._launch:
                self._show_line(client, self._launch)
                self._show_results(client, self._launch)

    def watch(self, launch: Launch) -> Watcher:
        """Call it once the run has its folder."""
        self._launch = launch
        return lambda metrics: self._show_round(launch.plan, metrics)

    def _show_round(self, plan: Plan, metrics: Sequence[Row]) -> None:
        rounds = plan.config.total_rounds
        with self._client(retries=0) as client:
            share, line = metrics[-1]["round"] / rounds, cards.progress_line(metrics, rounds)
            self._show(client, "progress", ProgressArtifact(progress=100 * share, description=line))
            if time.monotonic() - self._drawn_at > _REDRAW_SECONDS:
                self._show_curves(client, plan, metrics)

    def _show_results(self, client: SyncPrefectClient, launch: Launch) -> None:
        folder = launch.folder
        results, metrics = read_results(folder), read_curves(folder)
        events = launch.history.events() if launch.history else []
        line = cards.progress_line(metrics, launch.plan.config.total_rounds)
        self._show(client, "progress", ProgressArtifact(progress=100, description=line))
        self._show_curves(client, launch.plan, metrics)
        if results["kind"] == "control":
            part, text, about = "robustness", cards.by_radius(results), "Return against the attack's radius"
        else:
            part, text, about = "samples", cards.samples(folder), "Rollouts of the first and last round"
        self._show(client, part, MarkdownArtifact(markdown=text, description=about))
        tables = {
            "evaluation": (wording.score_rows(results), "Hold-out scores, with 95% intervals"),
            "perturbations": (wording.perturbation_rows(results), "The hold-out, reworded and attacked"),
            "benchmarks": (wording.benchmark_rows(results), "External benchmarks, before and after"),
            "retention": (wording.retention_rows(results), "Retention sets, before and after"),
            "promotion": (wording.promotion_rows(results), "Right answers in the promotion test"),
        }
        for part, (rows, description) in tables.items():
            if rows:
                self._show(client, part, TableArtifact(table=rows, description=description))
        summary = cards.summary(launch.plan, folder, results, events[-1] if events else None)
        headline = events[-1].message if events else wording.conclusion(results)
        self._show(client, "summary", MarkdownArtifact(markdown=summary, description=headline))

    def _show_line(self, client: SyncPrefectClient, launch: Launch) -> None:
        events = launch.history.events() if launch.history else []
        if rows := wording.history_rows(events[::-1]):
            about = (
                "Every generation, the latest first. Counts go from the incumbent's right answers to the candidate's"
            )
            self._show(client, "history", TableArtifact(table=rows, description=about))
        if plot := cards.line(events):
            self._show(client, "line", MarkdownArtifact(markdown=plot, description="Hold-out accuracy by generation"))

    def _show_curves(self, client: SyncPrefectClient, plan: Plan, metrics: Sequence[Row]) -> None:
        self._drawn_at = time.monotonic()
        curves = MarkdownArtifact(markdown=cards.curves(plan, metrics), description="Training curves")
        self._show(client, "curves", curves)

    def _show(self, client: SyncPrefectClient, part: str, artifact: Artifact) -> None:
        """A run has one artifact under each key, which is updated in place."""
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
        """Prefect's own client retries for a minute, which would stall every round while the server is down."""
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


def key_prefix(pipeline: str) -> str:
    """Prefect allows lower-case letters, digits and dashes. A hash keeps `a_b` apart from `a-b`."""
    allowed = re.sub("[^a-z0-9-]", "-", pipeline.lower())
    return allowed if allowed == pipeline else f"{allowed}-{digest(pipeline)[:4]}"
