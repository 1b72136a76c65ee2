"""What the rounds have stored so far: their tables, and the checkpoint that goes with them."""

import logging
import shutil

import pyarrow as pa

from verigrad.errors import InputError
from verigrad.evaluation.scores import accuracy, group_by
from verigrad.stages.runtime import Runtime
from verigrad.store.checkpoint import Checkpoint, read_checkpoint, write_checkpoint
from verigrad.store.parquet import key_of, read_table, write_table
from verigrad.store.run_folder import ROUND_TABLES, RunFolder
from verigrad.tables.columns import Row, make_table
from verigrad.tables.schemas import check_table

logger = logging.getLogger(__name__)

_ADAM_STATE = ("step", "exp_avg", "exp_avg_sq")


class Ledger:
    def __init__(self, runtime: Runtime, folder: RunFolder, key: str) -> None:
        """Picks up from the folder's checkpoint if it was made under `key`, and otherwise starts afresh."""
        self._runtime, self._folder, self._key = runtime, folder, key
        self.metrics: list[Row] = []
        # By round. Round 0 is the untrained model.
        self.validation: dict[int, float | None] = {}
        self.best_weights = runtime.policy.weights()

        checkpoint = read_checkpoint(folder.checkpoint)
        if checkpoint and checkpoint.key == key and folder.rounds.exists():
            self._restore(checkpoint)
            logger.info("Resuming after round %d.", checkpoint.rounds)
        else:
            if folder.round_table("metrics", 1).exists():
                logger.warning("No checkpoint goes with these settings, so the stored rounds are being replaced.")
            folder.checkpoint.unlink(missing_ok=True)
            shutil.rmtree(folder.rounds, ignore_errors=True)

    @property
    def best_round(self) -> int:
        """The latest of the rounds with the highest validation accuracy."""
        return max(self.validation, key=lambda number: (self.validation[number] or 0, number))

    def store(self, name: str, number: int, table: pa.Table) -> pa.Table:
        write_table(self._folder.round_table(name, number), name, table, self._key)
        return table

    def store_validation(self, number: int, evaluation: pa.Table) -> None:
        self.validation[number] = accuracy(self.store("evaluation", number, evaluation).to_pylist())["accuracy"]
        if self.best_round == number:
            self.best_weights = self._runtime.policy.weights()

    def history(self, number: int) -> pa.Table:
        rounds = sorted({*self.validation, number})
        rows = ({"round": past, "validation_accuracy": self.validation.get(past)} for past in rounds)
        return check_table("history", make_table("history", rows), f"round {number}")

    def finish_round(self, number: int, metrics: pa.Table) -> None:
        """The checkpoint goes last: a round counts as done only once it is written."""
        self.metrics += self.store("metrics", number, metrics).to_pylist()
        runtime = self._runtime
        tensors = {"policy": runtime.policy.weights(), "best": self.best_weights, "ema": runtime.ema or {}}
        state = runtime.optimizer.state
        for part in _ADAM_STATE:
            tensors[part] = {name: state[p][part] for name, p in runtime.policy.parameters.items() if p in state}
        write_checkpoint(self._folder.checkpoint, Checkpoint(self._key, number, tensors))

    def _restore(self, checkpoint: Checkpoint) -> None:
        stored = read_rounds(self._folder, checkpoint.rounds, self._key)
        self.metrics = stored["metrics"]
        for number, rows in group_by(stored["evaluation"], "round").items():
            self.validation[number] = accuracy(rows)["accuracy"]

        runtime, tensors = self._runtime, checkpoint.tensors
        device = runtime.policy.model.device
        runtime.policy.load_weights(tensors["policy"])
        runtime.policy_version = sum(row["updates"] for row in self.metrics)
        runtime.ema = {name: value.to(device) for name, value in tensors["ema"].items()} if "ema" in tensors else None
        self.best_weights = tensors["best"]
        state = {
            index: {part: tensors[part][name] for part in _ADAM_STATE}
            for index, name in enumerate(runtime.policy.parameters)
            if name in tensors.get("step", {})
        }
        runtime.optimizer.load_state_dict({**runtime.optimizer.state_dict(), "state": state})


def read_rounds(folder: RunFolder, rounds: int, key: str) -> dict[str, list[Row]]:
    """Check every table of the finished rounds, and return the rows of the two small ones."""
    kept: dict[str, list[Row]] = {"metrics": [], "evaluation": []}
    for number in range(rounds + 1):
        for name in ROUND_TABLES if number else ["evaluation"]:
            if number and name == "evaluation" and kept["metrics"][-1]["validation_accuracy"] is None:
                continue
            path = folder.round_table(name, number)
            table = read_table(path, name)
            if key_of(table) != key:
                raise InputError(
                    f"{path}: belongs to a run with other settings. Delete {folder.rounds} to start again."
                )
            if name in kept:
                kept[name] += table.to_pylist()
    return kept
