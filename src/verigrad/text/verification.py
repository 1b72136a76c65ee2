"""Stage 3: give every rollout a reward and feedback."""

from dataclasses import asdict

import pyarrow as pa

from verigrad.config.algorithms import Dpo
from verigrad.problems.verifiers.verdict import Answer, right, wrong
from verigrad.store.tables import make_table
from verigrad.text.given_tasks import uses_references
from verigrad.text.runtime import Runtime
from verigrad.types import Row, Verdict
from verigrad.util.rows import group_by


def verify(runtime: Runtime, tasks: pa.Table, rollouts: pa.Table) -> pa.Table:
    task_of_group = {task["group"]: task for task in tasks.to_pylist()}
    verdicts = []
    rows = rollouts.drop_columns(["prompt_ids", "sampler_logprobs"]).to_pylist()
    for number, group in group_by(rows, "group").items():
        if runtime.config.algorithm.is_given_answers and not uses_references(runtime):
            judged = [_as_given(runtime, row) for row in group]
        else:
            answers = [Answer(row["completion"], row["completion_ids"]) for row in group]
            judged = runtime.judge(task_of_group[number], answers)
        verdicts += [row | asdict(verdict) for row, verdict in zip(group, judged, strict=True)]
    return make_table("verdicts", verdicts)


def _as_given(runtime: Runtime, row: Row) -> Verdict:
    """A pair or an accepted rollout was judged where it was made."""
    if isinstance(runtime.config.algorithm, Dpo) and row["sample"]:
        return wrong("Given as rejected.", row["completion"])
    return right("Given as right.", row["completion"])
