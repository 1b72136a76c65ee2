"""One finished run's cost and curves, whatever it trained."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from verigrad.experiments.comparison.arms import ArmRun
from verigrad.loop.curves import read_curves
from verigrad.store.files import read_json
from verigrad.store.run_folder import LINEAGE
from verigrad.store.stored_rounds import read_whole_table
from verigrad.types import Row
from verigrad.util.rows import mean_or_none

Results = dict[str, Any]


def of_any_run(run: ArmRun, at_the_end: Mapping[str, str], totals: Sequence[str], curves: Sequence[str]) -> Results:
    """The three name columns of the metrics."""
    summary, (start, *metrics) = read_json(run.folder.summary), read_curves(run.folder)
    timings = read_whole_table(run.folder, "timings")
    seconds = [0.0, *itertools.accumulate(timings["seconds"].to_pylist())]
    # One round's mean depends much on its tasks.
    late = metrics[-max(1, len(metrics) // 4) :]
    rounds = [start | {"budget_used": 0}, *metrics]
    return {
        "seed": run.seed,
        "folder": run.folder.path.as_posix(),
        # Not config.json's, which is the code that last scored the run.
        "code": read_json(run.folder.adapters["final"] / LINEAGE)["code"],
        **{name: summary[name] for name in ("rounds", "stop_reason", "message")},
        **{name: mean_of(late, column) for name, column in at_the_end.items()},
        "seconds": seconds[-1],
        "peak_memory": max(timings["peak_memory"].to_pylist()),
        "budget_used": metrics[-1]["budget_used"],
        **{name: sum(row[name] for row in metrics) for name in totals},
        "alarms": [finding["headline"] for finding in summary["diagnosis"] if finding["alarm"]],
        "curves": {"seconds": seconds, **{name: [row.get(name) for row in rounds] for name in curves}},
    }


def mean_of(rows: Sequence[Row], name: str) -> float | None:
    return mean_or_none(row[name] for row in rows if row[name] is not None)
