"""The loop.

generate tasks -> roll out -> verify -> filter -> train -> update EMA -> evaluate -> check plateau
      ^_______________ refill ____________|
"""

import time
from collections.abc import Iterator

import pyarrow as pa

from verigrad.loop.ledger import Ledger
from verigrad.loop.round_metrics import count_groups, sampling_metrics
from verigrad.loop.runtimes import AnyRuntime
from verigrad.loop.stages import Stages
from verigrad.loop.stopping import budget_used, draws_allowed, ends_phase, phase_after, stop_reason
from verigrad.store.schemas import check_table
from verigrad.store.tables import make_table
from verigrad.text.generation import generate_tasks
from verigrad.text.rollout import begin_rollout
from verigrad.text.runtime import Runtime
from verigrad.types import Row


def run_rounds(runtime: AnyRuntime, stages: Stages, ledger: Ledger, validation: pa.Table) -> Iterator[Row]:
    """Run the rounds that are left, yielding each one's metrics once it is safely stored."""
    if not ledger.validation:
        ledger.store_validation(0, stages.evaluate(runtime, 0, validation, "current", 0))

    pipeline = runtime.pipeline
    while stop_reason(pipeline, ledger.metrics) is None:
        runtime.enter(phase_after(pipeline, ledger.metrics))
        runtime.warm_up()
        number, started = len(ledger.metrics) + 1, time.perf_counter()
        drawn, batch = _collect(runtime, stages, ledger, number)
        metrics: Row = {"round": number, "phase": runtime.phase.name}
        metrics |= sampling_metrics(runtime.config, budget_used(ledger.metrics), **drawn, batch=batch)

        if isinstance(runtime, Runtime) and _samples_ahead(runtime, [*ledger.metrics, metrics]):
            begin_rollout(runtime, generate_tasks(runtime, number + 1, 0))
        update = stages.train(runtime, number, batch)
        metrics |= _checked_row("update", update, number)
        metrics |= _checked_row("ema", stages.update_ema(runtime, update), number)

        so_far = [*ledger.metrics, metrics]
        if ends_phase(pipeline, so_far) or stop_reason(pipeline, so_far) or number % pipeline.evaluation.every == 0:
            ledger.store_validation(number, stages.evaluate(runtime, number, validation, "current", 0))
        metrics |= _checked_row("plateau", stages.check_plateau(runtime, ledger.history(number)), number)

        metrics |= ledger.validation.get(number, {})
        ledger.finish_round(number, make_table("metrics", [metrics], pipeline.kind), time.perf_counter() - started)
        yield ledger.metrics[-1]


def _collect(runtime: AnyRuntime, stages: Stages, ledger: Ledger, number: int) -> tuple[dict[str, pa.Table], pa.Table]:
    """Draw from the unchanged policy until the batch is full, or the draws run out."""
    drawn: dict[str, pa.Table] = {}

    def keep(name: str, table: pa.Table) -> pa.Table:
        # Permissive, so that a table with the wrong columns is refused by its schema and not here.
        joined = pa.concat_tables([drawn[name], table], promote_options="permissive") if name in drawn else table
        drawn[name] = ledger.store(name, number, joined)
        return table

    for draw in range(draws_allowed(runtime.pipeline, ledger.metrics)):
        tasks = keep("tasks", stages.generate_tasks(runtime, number, draw))
        rollouts = keep("rollouts", stages.roll_out(runtime, tasks))
        keep("verdicts", stages.verify(runtime, tasks, rollouts))
        batch = ledger.store("batch", number, stages.filter_groups(runtime, *drawn.values()))
        if count_groups(batch) >= runtime.config.groups_a_round:
            break
    return drawn, batch


def _samples_ahead(runtime: Runtime, so_far: list[Row]) -> bool:
    """Never into another phase, which starts from the weights as they are."""
    if not runtime.config.sampler.overlap or runtime.config.algorithm.is_given_answers:
        return False
    return not (ends_phase(runtime.pipeline, so_far) or stop_reason(runtime.pipeline, so_far))


def _checked_row(name: str, table: pa.Table, number: int) -> Row:
    return dict(check_table(name, table, f"round {number}").to_pylist()[0])
