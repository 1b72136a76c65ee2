"""Stage 6: move the averaged policy, which is SDPO's teacher, towards the trained one."""

import math

import pyarrow as pa

from verigrad.algorithms.ema import ema_update
from verigrad.store.tables import make_table
from verigrad.text.runtime import Runtime


def update_ema(runtime: Runtime, update: pa.Table) -> pa.Table:
    """Once a round, and only if the round changed the policy."""
    if runtime.ema is None:
        return make_table("ema", [{"ema_distance": None}])
    current = runtime.policy.weights()
    if update["updates"][0].as_py():
        runtime.ema = ema_update(runtime.ema, current, runtime.config.ema.tau)
    distance = math.hypot(*(runtime.ema[name].dist(value).item() for name, value in current.items()))
    return make_table("ema", [{"ema_distance": distance}])
