"""Turn off the usage reporting of the libraries underneath."""

import os

TELEMETRY_OFF = {
    "DO_NOT_TRACK": "1",
    "DVC_NO_ANALYTICS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "WANDB_ERROR_REPORTING": "false",
}


def turn_off_telemetry() -> None:
    """Set the libraries' switches. Call it before they are imported, since some read their settings only once."""
    for name, value in TELEMETRY_OFF.items():
        os.environ.setdefault(name, value)
