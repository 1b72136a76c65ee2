"""Save what training has changed, and bring a fresh runtime to where any finished round left it."""

import itertools
import logging
from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import torch

from verigrad.loop.identity import differences
from verigrad.loop.runtimes import AnyRuntime
from verigrad.loop.stages import Stages
from verigrad.loop.stopping import phase_of
from verigrad.store.checkpoint import Checkpoint, newest_checkpoint, write_checkpoint
from verigrad.store.parquet import read_table
from verigrad.store.run_folder import RunFolder
from verigrad.types import Row, Weights
from verigrad.util import ranks
from verigrad.util.hashing import digest

logger = logging.getLogger(__name__)

_ADAM_STATE = ("step", "exp_avg", "exp_avg_sq")


def courses_of(key: str, metrics: Sequence[Row]) -> list[str]:
    """A hash for the start and for each round, of all that led to it."""
    return list(itertools.accumulate(metrics, digest, initial=key))


def save_state(runtime: AnyRuntime, folder: RunFolder, rounds: int, course: str, best: Weights) -> None:
    tensors = {
        "policy": {name: parameter.detach().float() for name, parameter in runtime.trained.items()},
        "best": best,
        **runtime.other_state(),
    }
    state = runtime.optimizer.state
    for part in _ADAM_STATE:
        tensors[part] = {name: state[p][part] for name, p in runtime.trained.items() if p in state}
    write_checkpoint(folder.checkpoints, Checkpoint(rounds, course, tensors, _setup_of(runtime)))


def _setup_of(runtime: AnyRuntime) -> dict[str, Any]:
    return runtime.describe() | {"threads": torch.get_num_threads(), "ranks": ranks.count()}


def restore_state(
    runtime: AnyRuntime, stages: Stages, folder: RunFolder, key: str, metrics: Sequence[Row], best_round: int = 0
) -> Weights:
    """Go to the end of the rounds in `metrics`, and return the weights of `best_round`.

    Rounds that no checkpoint covers are trained on again from their stored batches, which gives the same weights.
    """
    best, reached = runtime.policy.weights(), 0
    if checkpoint := newest_checkpoint(folder.checkpoints, courses_of(key, metrics)):
        best, reached = checkpoint.tensors["best"], checkpoint.rounds
        setup = _setup_of(runtime)
        if changes := differences(setup | checkpoint.setup, setup):
            logger.warning("The rounding will not be that of the stored rounds (%s).", changes)
        runtime.enter(phase_of(runtime.pipeline, metrics[:reached]))
        _load(runtime, checkpoint)
        runtime.policy_version = sum(row["updates"] for row in metrics[:reached])
    if reached < len(metrics):
        logger.info("Rebuilding rounds %d to %d from their stored batches.", reached + 1, len(metrics))

    inexact = []
    for row in metrics[reached:]:
        runtime.enter(phase_of(runtime.pipeline, metrics[: row["round"]]))
        update = train_again(runtime, stages, folder, row)
        stages.update_ema(runtime, update)
        if not update.to_pylist()[0].items() <= row.items():
            inexact.append(row["round"])
        if row["round"] == best_round:
            best = runtime.policy.weights()
    if inexact:
        logger.warning(
            "From round %d the rebuilt weights are not exactly the run's. Another machine or other code made it.",
            inexact[0],
        )
    return best


def train_again(runtime: Any, stages: Stages, folder: RunFolder, stored: Row) -> pa.Table:
    """The train stage on a stored batch, on the schedules that it had before any change of `rounds`."""
    config, number = runtime.config, stored["round"]
    runtime.config = config.model_copy(update={"rounds": stored["horizon"] or config.rounds})
    try:
        return stages.train(runtime, number, read_table(folder.round_table("batch", number), "batch"))
    finally:
        runtime.config = config


def _load(runtime: AnyRuntime, checkpoint: Checkpoint) -> None:
    tensors = checkpoint.tensors
    with torch.no_grad():
        for name, parameter in runtime.trained.items():
            parameter.copy_(tensors["policy"][name])
    runtime.load_other_state(tensors)
    state = {
        index: {part: tensors[part][name] for part in _ADAM_STATE}
        for index, name in enumerate(runtime.trained)
        if name in tensors.get("step", {})
    }
    runtime.optimizer.load_state_dict({**runtime.optimizer.state_dict(), "state": state})
