"""`verigrad replay`."""

import reprlib
from collections import Counter
from pathlib import Path

from verigrad.cli.stored import enter_workspace_of
from verigrad.store.run_folder import RunFolder
from verigrad.util.errors import RunError

_DIFFERENCES_SHOWN = 10


def print_replay(run: Path, number: int, stage: str) -> None:
    folder = RunFolder(RunFolder.existing(run.expanduser()).path.resolve())
    folder.refuse_unfinished_round(number)
    enter_workspace_of(folder.path)

    from verigrad.experiments.stage_replay import Replay, differences

    stored, replayed = getattr(Replay(folder, number), stage)()
    found = list(differences(stored, replayed))
    if not found:
        print(f"The {stage} stage of round {number} gives exactly what was stored. Rows compared: {len(stored)}.")
        return
    for row, column, old, new in found[:_DIFFERENCES_SHOWN]:
        print(f"{row}: {column} was {reprlib.repr(old)}, is {reprlib.repr(new)}")
    counts = ", ".join(f"{column} in {count}" for column, count in Counter(change.column for change in found).items())
    raise RunError(f"The {stage} stage of round {number} differs from the {len(stored)} stored rows: {counts}.")
