"""Prefect's server, deployments and artifacts. With `verigrad.flows`, the only part that imports Prefect."""

import logging
import os

from verigrad.util.garbage import collect_garbage_less_often
from verigrad.util.processes import end_with_owner, has_owner
from verigrad.util.telemetry import turn_off_telemetry

# A deployment's process starts in a flow, and not in the command line.
turn_off_telemetry()
# Any other process may be the user's own program, whose collector is left alone.
if has_owner():
    collect_garbage_less_often()
end_with_owner()
# A flow with no server to report to would have Prefect start one that any web page may call.
os.environ.setdefault("PREFECT_SERVER_EPHEMERAL_ENABLED", "false")
logging.getLogger("verigrad").setLevel(logging.INFO)
