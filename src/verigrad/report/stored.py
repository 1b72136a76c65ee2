"""Gather from a run folder what its reports show."""

from verigrad.evaluation.scores import accuracy
from verigrad.report.wording import Summary
from verigrad.store.files import read_json
from verigrad.store.parquet import read_table
from verigrad.store.run_folder import RunFolder
from verigrad.store.stored_rounds import read_metrics
from verigrad.tables.columns import Row


def read_results(folder: RunFolder) -> Summary:
    """A completed run's summary, with its timings and its promotion test."""
    promotion = read_json(folder.promotion) if folder.promotion.exists() else None
    return read_json(folder.summary) | read_json(folder.timing_of(folder.trained)) | {"promotion": promotion}


def read_curves(folder: RunFolder) -> list[Row]:
    """Each round's metrics, from a row for round 0."""
    first = read_table(folder.round_table("evaluation", 0), "evaluation").to_pylist()
    start = {"round": 0, "validation_accuracy": accuracy(first)["accuracy"]}
    return [start, *read_metrics(folder, folder.finished_rounds())]
