"""What follows the last round, as tasks."""

from prefect import task

from tasks import UNCACHED
from verigrad.flows import Training


@task(name="promotion test", **UNCACHED)
def try_for_promotion(run: Training) -> bool:
    return run.try_for_promotion()


@task(name="write report", **UNCACHED)
def report_run(run: Training) -> None:
    run.write_report()


@task(name="record in DVC", **UNCACHED)
def record_run(run: Training) -> bool:
    return run.record_in_dvc()
