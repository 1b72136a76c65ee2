"""Save what training has changed, and bring a fresh runtime to where any finished round left it."""

import logging
from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import torch

from verigrad.config.schema import Pipeline
from verigrad.loop.identity import differences
from verigrad.loop.runtime import AnyLearner, Runtime
from verigrad.loop.stopping import phase_of
from verigrad.store.checkpoint import Checkpoint, histories_of, newest_checkpoint, write_checkpoint
from verigrad.store.parquet import read_table
from verigrad.store.run_folder import RunFolder
from verigrad.types import Row, Weights
from verigrad.util import ranks

logger = logging.getLogger(__name__)


def save_state(learner: AnyLearner, folder: RunFolder, rounds: int, history: str, best: Weights) -> None:
    tensors = learner.checkpoint() | {"best": best}
    write_checkpoint(folder.checkpoints, Checkpoint(rounds, history, tensors, _setup_of(learner)))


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
        best, reached = checkpoint.tensors["best"], checkpoint.rounds
        setup = _setup_of(learner)
        if changes := differences(setup | checkpoint.setup, setup):
            logger.warning("The rounding will not be that of the stored rounds (%s).", changes)
        runtime.enter(phase_of(pipeline, metrics[:reached]))
        learner.restore(checkpoint.tensors)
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
    return best


def train_again(runtime: Runtime, folder: RunFolder, stored: Row) -> pa.Table:
    """The train stage on a stored batch, on the schedules that it had before any change of `rounds`."""
    learner, config, number = runtime.learner, runtime.config, stored["round"]
    learner.config = config.model_copy(update={"rounds": stored["horizon"] or config.rounds})
    try:
        return runtime.stages.train(runtime, number, read_table(folder.round_table("batch", number), "batch"))
    finally:
        learner.config = config
