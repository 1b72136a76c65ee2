"""Log a run to TensorBoard's files."""

import json
import re
import textwrap
import time
from collections.abc import Sequence
from pathlib import Path

from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from verigrad.report.trackers.messages import Closing, Step, TrackedRun


class TensorBoard:
    def __init__(self, run: TrackedRun) -> None:
        # With the id, so that a run that starts again under one name is not drawn over the old one.
        folder = Path(run.place, re.sub(r"[^\w.-]+", "-", f"{run.name[-50:]}-{run.id}"))
        self._logged = {
            (value.tag, event.step): value
            for file in sorted(folder.glob("*tfevents*"))
            for event in LegacyEventFileLoader(str(file)).Load()
            for value in event.summary.value
        }
        self._writer = EventFileWriter(str(folder))
        # TensorBoard reads text as Markdown, where this is a block of code.
        settings = text_pb("settings", textwrap.indent(json.dumps(run.settings, indent=2), "    "))
        self._write(0, time.time(), [value for value in settings.value if self._logged.get((value.tag, 0)) != value])

    def log(self, steps: Sequence[Step]) -> None:
        for step in steps:
            new = [value for value in _values(step) if (value.tag, step.round) not in self._logged]
            self._write(step.round, step.time, new)
        self._writer.flush()

    def close(self, closing: Closing) -> None:
        if scores := closing.scores:
            # The hold-out may have been scored again, on other tasks.
            changed = [value for value in _values(scores) if self._logged.get((value.tag, scores.round)) != value]
            self._write(scores.round, scores.time, changed)
        self._writer.close()

    def _write(self, step: int, wall_time: float, values: Sequence[Summary.Value]) -> None:
        if values:
            self._writer.add_event(Event(step=step, wall_time=wall_time, summary=Summary(value=values)))


def _values(step: Step) -> list[Summary.Value]:
    return [Summary.Value(tag=name, simple_value=value) for name, value in step.figures.items()]
