"""Stage 8: decide whether the validation score has stopped moving in this phase."""

import pyarrow as pa
import pyarrow.compute as pc

from verigrad.store.tables import make_table
from verigrad.text.runtime import Runtime


def check_plateau(runtime: Runtime, history: pa.Table) -> pa.Table:
    """`history` has `round` and the score for each round that validated, and for this one last."""
    rule, score = runtime.config.plateau, history.column_names[1]
    before = runtime.phase.rounds_before
    recent = history.filter(pc.field("round") >= before)[score].drop_null().to_pylist()[-rule.window :]
    latest = history.slice(len(history) - 1).to_pylist()[0]
    if len(recent) < rule.window or latest[score] is None:
        return make_table("plateau", [{"validation_range": None, "plateau": False}])
    # Returns have no fixed scale, so their range counts as a share of the largest.
    unit = (max(map(abs, recent)) or 1) if runtime.config.kind == "control" else 1
    # Rounded, so that a range of exactly the threshold is not under it by a rounding error.
    spread = round((max(recent) - min(recent)) / unit, 12)
    reached = rule.enabled and latest["round"] - before >= rule.min_rounds and spread < rule.threshold
    return make_table("plateau", [{"validation_range": spread, "plateau": reached}])
