"""The two stages that are the same for every kind."""

import pyarrow as pa
import pyarrow.compute as pc

from verigrad.loop.runtime import Runtime
from verigrad.store.tables import make_table


def update_ema(runtime: Runtime, update: pa.Table) -> pa.Table:
    """Stage 6: move the average of the weights towards the policy, if the round changed that."""
    distance = runtime.learner.update_average(has_moved=update["updates"][0].as_py() > 0)
    return make_table("ema", [{"ema_distance": distance}])


def check_plateau(runtime: Runtime, history: pa.Table) -> pa.Table:
    """Stage 8: decide whether the validation score has stopped moving in this phase.

    `history` has `round` and the score for each round that validated, and for this one last.
    """
    settings, score = runtime.config.plateau, history.column_names[1]
    before = runtime.phase.rounds_before
    recent = history.filter(pc.field("round") >= before)[score].drop_null().to_pylist()[-settings.window :]
    latest = history.slice(len(history) - 1).to_pylist()[0]
    if len(recent) < settings.window or latest[score] is None:
        return make_table("plateau", [{"validation_range": None, "plateau": False}])
    unit = (max(map(abs, recent)) or 1) if settings.is_relative else 1
    # Rounded, so that a range of exactly the threshold is not under it by a rounding error.
    spread = round((max(recent) - min(recent)) / unit, 12)
    reached = settings.enabled and latest["round"] - before >= settings.min_rounds and spread < settings.threshold
    return make_table("plateau", [{"validation_range": spread, "plateau": reached}])
