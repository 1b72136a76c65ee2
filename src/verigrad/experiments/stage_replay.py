"""Run one stage of one round again from its stored inputs, and compare it with what was stored."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from verigrad.experiments.plans import require_text
from verigrad.loop.ledger import plateau_history, restore_state, train_again
from verigrad.loop.plan import Plan
from verigrad.loop.runtime import Runtime, Stages
from verigrad.loop.stopping import phase_of
from verigrad.loop.summary import read_curves
from verigrad.store.parquet import has_validated, key_of_rounds, read_metrics, read_table
from verigrad.store.run_folder import RunFolder
from verigrad.store.tables import LOGGED, REWARDS, columns_of
from verigrad.types import Row
from verigrad.util.errors import InputError

_IDENTITY = ("group", "sample", "task_id", "greedy", "episode", "attack")


class Difference(NamedTuple):
    row: str
    column: str
    stored: object
    replayed: object


class Replay:
    """Writes nothing. Each public method is a stage, and gives the stored table and the new one."""

    def __init__(self, folder: RunFolder, number: int, plan: Plan, stages: Stages) -> None:
        self._folder, self._number, self._plan, self._stages = folder, number, plan, stages
        self._metrics = read_metrics(folder, number)
        self._phase = phase_of(self._plan.config, self._metrics)

    def generate(self) -> tuple[pa.Table, pa.Table]:
        tables = [self._stages.generate_tasks(self._runtime, self._number, draw) for draw in range(len(self._draws))]
        return self._stored("tasks"), pa.concat_tables(tables)

    def rollout(self) -> tuple[pa.Table, pa.Table]:
        self._go_to(self._number - 1)
        self._plan.kind.answer_as_stored(self._runtime, self._stored("rollouts"))
        return self._stored("rollouts"), pa.concat_tables(self._stages.roll_out(self._runtime, d) for d in self._draws)

    def verify(self) -> tuple[pa.Table, pa.Table]:
        verdicts = self._stages.verify(self._runtime, self._stored("tasks"), self._stored("rollouts"))
        stored = self._stored("verdicts")
        # What a function logs steers nothing, and may be such as the time that it took.
        return stored.select([column for column in stored.column_names if column not in LOGGED]), verdicts

    def filter(self) -> tuple[pa.Table, pa.Table]:
        if self._plan.kind.filter_reads_weights:
            self._go_to(self._number - 1)
        batch = self._stages.filter_groups(self._runtime, *map(self._stored, ("tasks", "rollouts", "verdicts")))
        return self._stored("batch"), batch

    def train(self) -> tuple[pa.Table, pa.Table]:
        self._go_to(self._number - 1)
        return self._stored_row("update"), train_again(self._runtime, self._folder, self._metrics[-1])

    def ema(self) -> tuple[pa.Table, pa.Table]:
        require_text(self._plan.config, "--stage ema")
        update, _ = self.train()
        return self._stored_row("ema"), self._stages.update_ema(self._runtime, update)

    def evaluate(self) -> tuple[pa.Table, pa.Table]:
        if not has_validated(self._metrics[-1]):
            every = self._plan.config.evaluation.every
            raise InputError(f"--round {self._number}: that round did not validate. evaluation.every is {every}.")
        self._go_to(self._number)
        self._plan.kind.answer_as_stored(self._runtime, self._stored("evaluation"))
        tasks = read_table(self._folder.split("validation"), "split")
        return self._stored("evaluation"), self._stages.evaluate(self._runtime, self._number, tasks, "current", 0)

    def plateau(self) -> tuple[pa.Table, pa.Table]:
        validated = {row["round"]: row for row in read_curves(self._folder, self._plan.kind) if has_validated(row)}
        history = plateau_history(validated, self._number, self._plan.config)
        return self._stored_row("plateau"), self._stages.check_plateau(self._runtime, history)

    @cached_property
    def _runtime(self) -> Runtime:
        # Task files and verifiers may have changed: to show what that does is what a replay is for.
        self._plan.refuse_changed_inputs(self._folder, files=False)
        runtime = self._plan.kind.start(self._folder, self._stages, read_only=True)
        runtime.enter(self._phase)
        return runtime

    @cached_property
    def _draws(self) -> list[pa.Table]:
        tasks = self._stored("tasks")
        draw = pc.divide(tasks["group"], self._runtime.config.groups_a_round)
        return [tasks.filter(pc.equal(draw, number)) for number in draw.unique()]

    def _go_to(self, rounds: int) -> None:
        key = key_of_rounds(self._folder) or ""
        restore_state(self._plan.config, self._runtime, self._folder, key, self._metrics[:rounds])
        self._runtime.enter(self._phase)

    def _stored(self, name: str) -> pa.Table:
        return read_table(self._folder.round_table(name, self._number), name)

    def _stored_row(self, name: str) -> pa.Table:
        metrics, kind = self._stored("metrics"), self._plan.config.kind
        unlisted = [column for column in metrics.column_names if column not in columns_of("metrics", kind)]
        own = [column for column in unlisted if name == "update" and not column.startswith(REWARDS)]
        return metrics.select([*columns_of(name, kind), *own])


def differences(stored: pa.Table, replayed: pa.Table) -> Iterator[Difference]:
    """Rows are matched by what identifies them, so one that is missing does not put the rest out of step."""

    def by_identity(table: pa.Table) -> dict[str, Row]:
        rows = table.to_pylist()
        return {", ".join(f"{name} {row[name]}" for name in _IDENTITY if name in row) or "the row": row for row in rows}

    old, new = by_identity(stored), by_identity(replayed)
    for row in old | new:
        if row not in old or row not in new:
            yield Difference(row, "present", row in old, row in new)
        else:
            changed = (column for column, value in old[row].items() if new[row].get(column) != value)
            yield from (Difference(row, column, old[row][column], new[row].get(column)) for column in changed)
