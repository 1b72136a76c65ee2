"""Prefect flows, and their deployments."""

import logging

from verigrad.telemetry import turn_off_telemetry

# A deployment's process starts here, and not in the command line.
turn_off_telemetry()
logging.getLogger("verigrad").setLevel(logging.INFO)
