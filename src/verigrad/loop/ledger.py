"""What the rounds have stored so far, and how a fresh runtime gets from that to where any of them left it."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa
import torch

from verigrad.config.schema import Pipeline
from verigrad.loop.kind import Kind
from verigrad.loop.plan import differences
from verigrad.loop.resuming import refuse_leak
from verigrad.loop.runtime import AnyLearner, Runtime
from verigrad.loop.stopping import phase_of
from verigrad.store.checkpoint import Checkpoint, histories_of, newest_checkpoint, write_checkpoint
from verigrad.store.files import read_json
from verigrad.store.integrity import check_adapter
from verigrad.store.parquet import read_rounds, read_table, write_table
from verigrad.store.round_backups import keep_round, make_room
from verigrad.store.run_folder import LINEAGE, RunFolder
from verigrad.store.schemas import check_table
from verigrad.store.side_inputs import (
    FilesRead,
    SideInputs,
    own_files_of_rounds,
    pin_stages,
    refuse_edited,
    side_inputs_of_rounds,
)
from verigrad.store.tables import columns_of, make_table
from verigrad.types import Row, Weights
from verigrad.util import ranks
from verigrad.util.errors import InputError
from verigrad.util.hashing import digest
from verigrad.util.memory import peak_memory
from verigrad.util.rows import group_by

logger = logging.getLogger(__name__)


class Ledger:
    def __init__(
        self, kind: Kind, runtime: Runtime, folder: RunFolder, key: str, files: FilesRead | None = None
    ) -> None:
        """Brings `runtime` to the end of the rounds that the folder holds under `key`."""
        self._kind, self._runtime, self._folder, self._key = kind, runtime, folder, key
        edited = pin_stages(vars(runtime.stages).values())
        make_room(folder, key, kind.config.total_rounds, edited)
        earlier = side_inputs_of_rounds(folder)
        self._files = files or FilesRead([])
        self._side_inputs = SideInputs(earlier.files if earlier else {}, edited)
        self._own_files = own_files_of_rounds(folder)
        stored = read_rounds(folder, key)
        self.metrics = stored["metrics"]
        # Columns of the metrics, by round. Round 0 is the policy that the run starts from.
        validated = group_by(stored["evaluation"], "round")
        self.validation = {number: kind.validation_figures(answers) for number, answers in validated.items()}
        self._held_back: set[tuple[str, str | None]] = set()
        if self.metrics:
            self._take_up_splits(stored["evaluation"])
        self.best_weights = restore_state(kind.config, runtime, folder, key, self.metrics, self.best_round)
        self._history = histories_of(folder, key, len(self.metrics))[-1]
        if self.metrics:
            self._save_state(len(self.metrics))
            logger.info("Resuming after round %d of %d.", len(self.metrics), kind.config.total_rounds)
            if self.metrics[-1]["horizon"] not in (None, runtime.config.rounds):
                logger.warning(
                    "The schedules of those rounds ran towards round %d, so this run will differ from one "
                    "that had %d rounds from the start.",
                    self.metrics[-1]["horizon"],
                    runtime.config.rounds,
                )

    def _take_up_splits(self, validated: Sequence[Row]) -> None:
        validation, holdout = (read_table(self._folder.split(name), "split") for name in ("validation", "holdout"))
        if {row["task_id"] for row in validated} != set(validation["id"].to_pylist()):
            logger.warning(
                "The stored rounds were validated on other tasks, so their scores do not compare with later ones."
            )
        self._held_back = self._kind.prompts_of(validation) | self._kind.prompts_of(holdout)

    @property
    def curves(self) -> list[Row]:
        """Each round's metrics, after a row for round 0 that has the first validation."""
        return [{"round": 0, **self.validation[0]}, *self.metrics]

    @property
    def best_round(self) -> int:
        """The latest of the rounds with the highest validation score."""
        score = self._runtime.config.score
        return max(self.validation, key=lambda number: (self.validation[number][score] or 0, number), default=0)

    def store(self, name: str, number: int, table: pa.Table) -> pa.Table:
        write_table(self._folder.round_table(name, number), name, table, self._key)
        if name == "tasks" and self._held_back:
            refuse_leak(self._held_back, self._kind.prompts_of(table), self._folder)
        return table

    def store_validation(self, number: int, evaluation: pa.Table) -> None:
        answers = self.store("evaluation", number, evaluation).to_pylist()
        self.validation[number] = self._kind.validation_figures(answers)
        if self.best_round == number:
            self.best_weights = self._runtime.learner.policy.weights()

    def finish_round(self, number: int, metrics: pa.Table, seconds: float) -> None:
        """A round is finished once its metrics are written. A checkpoint that then fails can be rebuilt."""
        cost = {"round": number, "seconds": seconds, "peak_memory": peak_memory(self._runtime.learner.device)}
        self._own_files = self._files.own_with_earlier(self._own_files)
        timings = make_table("timings", [cost])
        write_table(self._folder.round_table("timings", number), "timings", timings, self._key, self._own_files)
        self._side_inputs = self._side_inputs._replace(files=self._files.with_earlier(self._side_inputs.files))
        refuse_edited(self._side_inputs.files, self._own_files)
        write_table(
            self._folder.round_table("metrics", number), "metrics", metrics, self._key, self._side_inputs._asdict()
        )
        self.metrics += metrics.to_pylist()
        keep_round(self._folder, number)
        self._history = digest(self._history, self.metrics[-1])
        self._save_state(number)

    def _save_state(self, rounds: int) -> None:
        learner = self._runtime.learner
        tensors = learner.checkpoint() | {"best": self.best_weights}
        write_checkpoint(self._folder.checkpoints, Checkpoint(rounds, self._history, tensors, _setup_of(learner)))


def plateau_history(validation: Mapping[int, Row], number: int, config: Pipeline) -> pa.Table:
    """Leaves out a validation that was made only because a run ended there, so that extending it changes nothing."""
    every, (_, column) = config.evaluation.every, columns_of("history", config.kind)
    regular = {past: row[config.score] for past, row in validation.items() if past % every == 0 and past <= number}
    rows = ({"round": past, column: regular.get(past)} for past in sorted({*regular, number}))
    return check_table("history", make_table("history", rows, config.kind), f"round {number}")


def _setup_of(learner: AnyLearner) -> dict[str, Any]:
    return learner.describe() | {"threads": torch.get_num_threads(), "ranks": ranks.count()}


def restore_state(
    pipeline: Pipeline, runtime: Runtime, folder: RunFolder, key: str, metrics: Sequence[Row], best_round: int = 0
) -> Weights:
    """Go to the end of the rounds in `metrics`, and return the weights of `best_round`.

    Rounds that no checkpoint covers are trained on again from their stored batches, which gives the same weights.
    """
    learner = runtime.learner
    best, reached = learner.policy.weights(), 0
    if checkpoint := newest_checkpoint(folder.checkpoints, histories_of(folder, key, len(metrics))):
        reached = checkpoint.rounds
        setup = _setup_of(learner)
        if changes := differences(setup | checkpoint.setup, setup):
            logger.warning("The rounding will not be that of the stored rounds (%s).", changes)
        runtime.enter(phase_of(pipeline, metrics[:reached]))
        best = learner.restore(checkpoint.tensors)
        learner.version = sum(row["updates"] for row in metrics[:reached])
    if reached < len(metrics):
        logger.info("Rebuilding rounds %d to %d from their stored batches.", reached + 1, len(metrics))
    inexact = []
    for row in metrics[reached:]:
        runtime.enter(phase_of(pipeline, metrics[: row["round"]]))
        update = train_again(runtime, folder, row)
        runtime.stages.update_ema(runtime, update)
        # A figure that is newer than the round has nothing to be compared with.
        if any(row.get(name) not in (None, value) for name, value in update.to_pylist()[0].items()):
            inexact.append(row["round"])
        if row["round"] == best_round:
            best = learner.policy.weights()
    if inexact:
        logger.warning(
            "From round %d the rebuilt weights are not exactly the run's. Another machine or other code made it.",
            inexact[0],
        )
        best = _take_saved_adapters(
            learner, folder, best, {"final": len(metrics), "ema": len(metrics), "best": best_round}
        )
    return best


def _take_saved_adapters(learner: AnyLearner, folder: RunFolder, best: Weights, rounds: Mapping[str, int]) -> Weights:
    """Put the run's own weights in place of rebuilt ones, where it saved those of the same round. Returns the best."""
    tensors = learner.checkpoint() | {"best": best}
    for name, part in (("final", "policy"), ("ema", "ema"), ("best", "best")):
        # One that is missing or damaged is made again from the rebuilt weights.
        with suppress(InputError):
            if tensors.get(part) and read_json(folder.adapters[name] / LINEAGE)["round"] == rounds[name]:
                check_adapter(folder.adapters[name])
                tensors[part] = tensors[part] | learner.read_weights(folder.adapters[name])
    return learner.restore(tensors)


def train_again(runtime: Runtime, folder: RunFolder, stored: Row) -> pa.Table:
    """The train stage on a stored batch, on the schedules that it had before any change of `rounds`."""
    learner, config, number = runtime.learner, runtime.config, stored["round"]
    learner.config = config.model_copy(update={"rounds": stored["horizon"] or config.rounds})
    try:
        return runtime.stages.train(runtime, number, read_table(folder.round_table("batch", number), "batch"))
    finally:
        learner.config = config
