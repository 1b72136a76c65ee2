"""The training flow."""

from typing import Any

from prefect import flow

from tasks.finish import record_run, report_run, try_for_promotion
from tasks.stages import STAGES
from verigrad.flows import run_name, training


@flow(name="train", flow_run_name=run_name, persist_result=False)
def train(
    pipeline: str,
    overrides: list[str] | dict[str, Any] | None = None,
    out: str | None = None,
    continual: bool = False,
) -> dict[str, Any]:
    """Run a pipeline of pipelines.yaml, with each stage of each round as a task.

    Args:
        pipeline: Its name, or COMPARISON/ARM.
        overrides: Keys to change, such as ["seed=1"] or {"seed": 1}.
        out: The run folder. By default, one in data/.
        continual: Start from the last promoted adapter, and promote the result if it is better.
    """
    with training(pipeline, overrides, out, continual=continual) as run:
        run.train(STAGES)
        if continual:
            try_for_promotion(run)
        report_run(run)
        record_run(run)
    return run.result()
