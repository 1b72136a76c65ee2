"""Stage 3: give every rollout a reward and feedback."""

from dataclasses import asdict

import pyarrow as pa

from verigrad.evaluation.scores import group_by
from verigrad.stages.runtime import Runtime
from verigrad.tables.columns import make_table
from verigrad.verifiers.verdict import Answer


def verify(runtime: Runtime, tasks: pa.Table, rollouts: pa.Table) -> pa.Table:
    task_of_group = {task["group"]: task for task in tasks.to_pylist()}
    verdicts = []
    rows = rollouts.drop_columns(["prompt_ids", "sampler_logprobs"]).to_pylist()
    for number, group in group_by(rows, "group").items():
        answers = [Answer(row["completion"], row["completion_ids"]) for row in group]
        judged = runtime.judge(task_of_group[number], answers)
        verdicts += [row | asdict(verdict) for row, verdict in zip(group, judged, strict=True)]
    return make_table("verdicts", verdicts)
