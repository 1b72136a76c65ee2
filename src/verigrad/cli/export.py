"""`verigrad export`."""

import logging
from pathlib import Path

from verigrad.cli.stored import enter_workspace_of
from verigrad.experiments.trained_adapter import TrainedAdapter
from verigrad.store.files import read_json
from verigrad.store.run_folder import refuse_inside_run

logger = logging.getLogger(__name__)


def export_model(run: Path, out: Path, which: str | None) -> None:
    adapter, out = TrainedAdapter.find(run.expanduser(), which), out.expanduser().resolve()
    refuse_inside_run(out)
    enter_workspace_of(adapter.path)
    if adapter.run and adapter.run.promotion.exists() and not read_json(adapter.run.promotion)["passed"]:
        logger.warning("This generation was not promoted. Its line's `promoted` is the adapter that was.")

    from verigrad.experiments.exporting.merged_model import export_merged

    export_merged(adapter, out)
    print(out)
