"""A run's metrics as its curves need them."""

from verigrad.loop.validation import validation_figures
from verigrad.store.parquet import read_table
from verigrad.store.run_folder import RunFolder
from verigrad.store.stored_rounds import read_metrics
from verigrad.store.tables import kind_of
from verigrad.types import Row


def read_curves(folder: RunFolder) -> list[Row]:
    """Each round's metrics, from a row for round 0."""
    first = read_table(folder.round_table("evaluation", 0), "evaluation")
    start = {"round": 0, **validation_figures(kind_of(first), first.to_pylist())}
    return [start, *read_metrics(folder, folder.finished_rounds())]
