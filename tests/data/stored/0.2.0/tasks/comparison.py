"""A comparison's report, in reports/ and in the Prefect UI."""

from typing import Any

from prefect import task

from tasks import UNCACHED
from verigrad.flows import Comparison


@task(name="write comparison", **UNCACHED)
def report_comparison(comparison: Comparison) -> dict[str, Any]:
    return comparison.report()
