"""`verigrad inspect`."""

from pathlib import Path

from verigrad.experiments.plans import read_plan
from verigrad.report.view import RolloutFilter
from verigrad.store.run_folder import RunFolder


def print_rollouts(run: Path, wanted: RolloutFilter, *, as_json: bool) -> None:
    folder = RunFolder.existing(run.expanduser())
    for number in wanted.rounds:
        folder.refuse_unfinished_round(number)
    read_plan(folder).kind.view.print_rollouts(folder, wanted, as_json=as_json)
