"""The eight stages of a round, as tasks.

None is retried. Each is a deterministic function of its inputs, so a second try would fail the same way,
and `train` and `update_ema` change the weights. A failed run resumes from its last checkpoint instead.
"""

from collections.abc import Callable

import pyarrow as pa
from prefect import get_run_logger, task

from tasks import UNCACHED
from verigrad.flows import plain_stages


@task(name="generate tasks", **UNCACHED)
def generate_tasks(runtime: object, round_number: int, draw: int) -> pa.Table:
    tasks = plain_stages(runtime).generate_tasks(runtime, round_number, draw)
    get_run_logger().info("Round %d, draw %d: %d tasks.", round_number, draw + 1, len(tasks))
    return tasks


@task(name="roll out", **UNCACHED)
def roll_out(runtime: object, tasks: pa.Table) -> pa.Table:
    rollouts = plain_stages(runtime).roll_out(runtime, tasks)
    get_run_logger().info("%d samples.", len(rollouts))
    return rollouts


@task(name="verify", **UNCACHED)
def verify(runtime: object, tasks: pa.Table, rollouts: pa.Table) -> pa.Table:
    verdicts = plain_stages(runtime).verify(runtime, tasks, rollouts)
    get_run_logger().info("%d of %d verdicts are correct.", verdicts["correct"].to_pylist().count(True), len(verdicts))
    return verdicts


@task(name="filter", **UNCACHED)
def filter_groups(runtime: object, tasks: pa.Table, rollouts: pa.Table, verdicts: pa.Table) -> pa.Table:
    batch = plain_stages(runtime).filter_groups(runtime, tasks, rollouts, verdicts)
    get_run_logger().info("Kept %d of %d samples.", len(batch), len(rollouts))
    return batch


@task(name="train", **UNCACHED)
def train(runtime: object, round_number: int, batch: pa.Table) -> pa.Table:
    update = plain_stages(runtime).train(runtime, round_number, batch)
    get_run_logger().info("Round %d: %s", round_number, update.to_pylist()[0])
    return update


@task(name="update EMA", **UNCACHED)
def update_ema(runtime: object, update: pa.Table) -> pa.Table:
    return plain_stages(runtime).update_ema(runtime, update)


@task(name="evaluate", **UNCACHED)
def evaluate(runtime: object, round_number: int, tasks: pa.Table, policy_name: str, samples: int) -> pa.Table:
    evaluation = plain_stages(runtime).evaluate(runtime, round_number, tasks, policy_name, samples)
    get_run_logger().info("The %s policy of round %d was scored on %d tasks.", policy_name, round_number, len(tasks))
    return evaluation


@task(name="check plateau", **UNCACHED)
def check_plateau(runtime: object, history: pa.Table) -> pa.Table:
    return plain_stages(runtime).check_plateau(runtime, history)


STAGES: dict[str, Callable[..., pa.Table]] = {
    "generate_tasks": generate_tasks,
    "roll_out": roll_out,
    "verify": verify,
    "filter_groups": filter_groups,
    "train": train,
    "update_ema": update_ema,
    "evaluate": evaluate,
    "check_plateau": check_plateau,
}
