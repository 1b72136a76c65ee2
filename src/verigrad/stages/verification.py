"""Stage 3: give every rollout a reward and feedback."""

from dataclasses import asdict

import pyarrow as pa

from verigrad.stages.runtime import Runtime
from verigrad.tables.columns import make_table
from verigrad.verifiers.verdict import judge


def verify(runtime: Runtime, tasks: pa.Table, rollouts: pa.Table) -> pa.Table:
    task_of_group = {task["group"]: task for task in tasks.to_pylist()}
    verdicts = []
    for rollout in rollouts.select(["round", "group", "sample", "task_id", "completion"]).to_pylist():
        task = task_of_group[rollout["group"]]
        verdicts.append(rollout | asdict(judge(runtime.verifiers[task["category"]], task, rollout["completion"])))
    return make_table("verdicts", verdicts)
