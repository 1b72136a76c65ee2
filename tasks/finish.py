"""What follows the last round, as tasks."""

from prefect import task

from tasks import UNCACHED
from verigrad.continual.promotion import compare_with_incumbent
from verigrad.launch import Launch
from verigrad.loop.job import Job


@task(name="promotion test", **UNCACHED)
def try_for_promotion(job: Job, launch: Launch) -> bool:
    assert launch.generation
    return compare_with_incumbent(job, launch.generation)


@task(name="write report", **UNCACHED)
def report_run(launch: Launch) -> None:
    launch.report()


@task(name="record in DVC", **UNCACHED)
def record_run(launch: Launch) -> bool:
    return launch.record()
