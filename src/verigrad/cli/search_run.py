"""The process of one of a search's runs, which `verigrad compare` starts as it starts `verigrad run` for any other."""

from pathlib import Path
from typing import Annotated

import typer

from verigrad.cli.main import NoPrefect, Overrides, app, main
from verigrad.util.errors import stopping_cleanly


def trial(name: str, out: Annotated[Path, typer.Option()], overrides: Overrides, no_prefect: NoPrefect = False) -> None:
    """Run COMPARISON/ARM@SAMPLES."""
    with stopping_cleanly():
        from verigrad.experiments.workspace import Workspace

        workspace = Workspace.enter()
        if no_prefect:
            from verigrad.experiments.launch import Launch
            from verigrad.experiments.trial import run_trial, split_name

            arm, stop = split_name(name)
            assert stop
            launch = Launch(workspace, arm, overrides or [], out)
            with launch.locked():
                run_trial(launch.job, stop)
        else:
            with workspace.flows():
                from verigrad.orchestration.server import start_flow

                start_flow("train", name, overrides, str(out))


if __name__ == "__main__":
    app.command()(trial)
    main()
