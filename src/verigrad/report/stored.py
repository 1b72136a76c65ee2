"""Gather from a run folder what its reports show."""

from verigrad.report.wording import Summary
from verigrad.store.files import read_json
from verigrad.store.run_folder import RunFolder


def read_results(folder: RunFolder) -> Summary:
    """A completed run's summary, with its timings and its promotion test."""
    promotion = read_json(folder.promotion) if folder.promotion.exists() else None
    return read_json(folder.summary) | read_json(folder.timing_of(folder.trained)) | {"promotion": promotion}
