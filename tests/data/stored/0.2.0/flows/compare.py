"""The comparison flow. Each arm and seed is a run of the training flow."""

from typing import Any

from prefect import flow

from tasks.comparison import report_comparison
from verigrad.flows import Comparison


@flow(name="compare", flow_run_name="{comparison}", persist_result=False)
def compare(comparison: str, jobs: int = 1, workers: bool = False) -> dict[str, Any]:
    """Run a comparison of pipelines.yaml, and report which differences are real.

    Args:
        comparison: Its name.
        jobs: How many of its runs go at once.
        workers: Hand the runs to whatever serves the deployments, in place of starting them here.
    """
    arms = Comparison(comparison)
    arms.run(jobs, workers=workers)
    return report_comparison(arms)
