"""`verigrad export`."""

from pathlib import Path

from verigrad.cli.stored import enter_workspace_of
from verigrad.results.adapter import TrainedAdapter
from verigrad.store.run_folder import refuse_inside_run


def export_model(run: Path, out: Path, which: str | None) -> None:
    adapter, out = TrainedAdapter.find(run.expanduser(), which), out.expanduser().resolve()
    refuse_inside_run(out)
    enter_workspace_of(adapter.path)

    from verigrad.results.export import export_merged

    export_merged(adapter, out)
    print(out)
