"""The eight stages of a round, as tasks.

None is retried. Each is a deterministic function of its inputs, so a second try would fail the same way,
and `train` and `update_ema` change the weights. A failed run resumes from its last checkpoint instead.
"""

import pyarrow as pa
from prefect import get_run_logger, task

from tasks import UNCACHED
from verigrad.loop.runtimes import AnyRuntime, plain_stages
from verigrad.stages import Stages


@task(name="generate tasks", **UNCACHED)
def generate_tasks(runtime: AnyRuntime, round_number: int, draw: int) -> pa.Table:
    tasks = plain_stages(runtime.config).generate_tasks(runtime, round_number, draw)
    get_run_logger().info("Round %d, draw %d: %d tasks.", round_number, draw + 1, len(tasks))
    return tasks


@task(name="roll out", **UNCACHED)
def roll_out(runtime: AnyRuntime, tasks: pa.Table) -> pa.Table:
    rollouts = plain_stages(runtime.config).roll_out(runtime, tasks)
    get_run_logger().info("%d samples from policy version %d.", len(rollouts), runtime.policy_version)
    return rollouts


@task(name="verify", **UNCACHED)
def verify(runtime: AnyRuntime, tasks: pa.Table, rollouts: pa.Table) -> pa.Table:
    verdicts = plain_stages(runtime.config).verify(runtime, tasks, rollouts)
    get_run_logger().info("%d of %d verdicts are correct.", verdicts["correct"].to_pylist().count(True), len(verdicts))
    return verdicts


@task(name="filter", **UNCACHED)
def filter_groups(runtime: AnyRuntime, tasks: pa.Table, rollouts: pa.Table, verdicts: pa.Table) -> pa.Table:
    batch = plain_stages(runtime.config).filter_groups(runtime, tasks, rollouts, verdicts)
    get_run_logger().info("Kept %d of %d samples.", len(batch), len(rollouts))
    return batch


@task(name="train", **UNCACHED)
def train(runtime: AnyRuntime, round_number: int, batch: pa.Table) -> pa.Table:
    update = plain_stages(runtime.config).train(runtime, round_number, batch)
    get_run_logger().info("Round %d: %s", round_number, update.to_pylist()[0])
    return update


@task(name="update EMA", **UNCACHED)
def update_ema(runtime: AnyRuntime, update: pa.Table) -> pa.Table:
    return plain_stages(runtime.config).update_ema(runtime, update)


@task(name="evaluate", **UNCACHED)
def evaluate(runtime: AnyRuntime, round_number: int, tasks: pa.Table, policy_name: str, samples: int) -> pa.Table:
    evaluation = plain_stages(runtime.config).evaluate(runtime, round_number, tasks, policy_name, samples)
    get_run_logger().info("The %s policy of round %d was scored on %d tasks.", policy_name, round_number, len(tasks))
    return evaluation


@task(name="check plateau", **UNCACHED)
def check_plateau(runtime: AnyRuntime, history: pa.Table) -> pa.Table:
    return plain_stages(runtime.config).check_plateau(runtime, history)


STAGES = Stages(generate_tasks, roll_out, verify, filter_groups, train, update_ema, evaluate, check_plateau)
