"""The loop.

generate tasks -> roll out -> verify -> filter -> train -> update EMA -> evaluate -> check plateau
      ^_______________ refill ____________|
"""

import time
from collections.abc import Iterator

import pyarrow as pa

from verigrad.loop.kind import Kind
from verigrad.loop.ledger import Ledger, plateau_history
from verigrad.loop.runtime import Runtime
from verigrad.loop.stopping import budget_used, draws_allowed, ends_phase, phase_after, stop_reason
from verigrad.store.schemas import check_table
from verigrad.store.tables import REWARDS, make_table
from verigrad.types import Row


def run_rounds(kind: Kind, runtime: Runtime, ledger: Ledger, validation: pa.Table) -> Iterator[Row]:
    """Run the rounds that are left, yielding each one's metrics once it is safely stored."""
    stages = runtime.stages

    def is_last_of_phase(metrics: Row) -> bool:
        so_far = [*ledger.metrics, metrics]
        return bool(ends_phase(kind, so_far) or stop_reason(kind, so_far))

    if not ledger.validation:
        ledger.store_validation(0, stages.evaluate(runtime, 0, validation, "current", 0))
    while stop_reason(kind, ledger.metrics) is None:
        runtime.enter(phase_after(kind, ledger.metrics))
        number, started = len(ledger.metrics) + 1, time.perf_counter()

        drawn, batch = _collect(runtime, ledger, number, draws_allowed(kind, ledger.metrics))
        metrics = {"round": number, "phase": runtime.phase.name, **kind.round_metrics(runtime.phase.name, drawn, batch)}
        metrics["budget_used"] += budget_used(ledger.metrics)
        # Never into another phase, which starts from the weights as they are.
        if not is_last_of_phase(metrics):
            runtime.sample_ahead(number + 1)

        update = stages.train(runtime, number, batch)
        metrics |= _checked_row("update", update, number)
        metrics |= _checked_row("ema", stages.update_ema(runtime, update), number)

        if is_last_of_phase(metrics) or number % kind.config.evaluation.every == 0:
            ledger.store_validation(number, stages.evaluate(runtime, number, validation, "current", 0))
        history = plateau_history(ledger.validation, number, runtime.config)
        metrics |= _checked_row("plateau", stages.check_plateau(runtime, history), number)
        metrics |= ledger.validation.get(number, {})

        # Every file has every phase's columns, since pandas reads a folder with those of its first file.
        figures = dict.fromkeys(kind.config.metrics)
        figures |= {name: value for name, value in metrics.items() if value is not None or name.startswith(REWARDS)}
        ledger.finish_round(number, make_table("metrics", [figures], kind.config.kind), time.perf_counter() - started)
        yield ledger.metrics[-1]


def _collect(runtime: Runtime, ledger: Ledger, number: int, draws: int) -> tuple[dict[str, pa.Table], pa.Table]:
    """Draw from the unchanged policy until the batch is full, or the draws run out."""
    stages, drawn = runtime.stages, dict[str, pa.Table]()

    def keep(name: str, table: pa.Table) -> pa.Table:
        # Permissive, so that a table with the wrong columns is refused by its schema and not here.
        joined = pa.concat_tables([drawn[name], table], promote_options="permissive") if name in drawn else table
        drawn[name] = ledger.store(name, number, joined)
        return table

    for draw in range(draws):
        tasks = keep("tasks", stages.generate_tasks(runtime, number, draw))
        rollouts = keep("rollouts", stages.roll_out(runtime, tasks))
        keep("verdicts", stages.verify(runtime, tasks, rollouts))
        batch = ledger.store("batch", number, stages.filter_groups(runtime, *drawn.values()))
        if len(batch["group"].unique()) >= runtime.config.groups_a_round:
            break
    return drawn, batch


def _checked_row(name: str, table: pa.Table, number: int) -> Row:
    return dict(check_table(name, table, f"round {number}").to_pylist()[0])
