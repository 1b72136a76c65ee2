"""Prefect's server, deployments and artifacts. With `verigrad.flows`, the only part that imports Prefect."""

import logging

from verigrad.telemetry import turn_off_telemetry

# A deployment's process starts in a flow, and not in the command line.
turn_off_telemetry()
logging.getLogger("verigrad").setLevel(logging.INFO)
