"""What the rounds have stored so far: their tables, and the checkpoint that goes with them."""

import logging
from collections.abc import Mapping, Sequence

import pyarrow as pa

from verigrad.config.schema import Pipeline
from verigrad.loop.files_read import FilesRead, refuse_edited
from verigrad.loop.resume import courses_of, restore_state, save_state
from verigrad.loop.runtimes import AnyRuntime
from verigrad.loop.splits import Prompt, prompts_of, refuse_leak
from verigrad.loop.stages import Stages
from verigrad.loop.validation import validation_figures
from verigrad.store.edited_stages import pin_stages
from verigrad.store.parquet import read_table, write_table
from verigrad.store.round_backups import keep_round, make_room
from verigrad.store.run_folder import RunFolder
from verigrad.store.schemas import check_table
from verigrad.store.side_inputs import SideInputs, own_files_of_rounds, side_inputs_of_rounds
from verigrad.store.stored_rounds import read_rounds
from verigrad.store.tables import columns_of, make_table
from verigrad.types import Row
from verigrad.util.hashing import digest
from verigrad.util.memory import peak_memory
from verigrad.util.rows import group_by

logger = logging.getLogger(__name__)


class Ledger:
    def __init__(
        self, runtime: AnyRuntime, stages: Stages, folder: RunFolder, key: str, files: FilesRead | None = None
    ) -> None:
        """Brings `runtime` to the end of the rounds that the folder holds under `key`."""
        self._runtime, self._folder, self._key = runtime, folder, key
        edited = pin_stages(vars(stages).values())
        make_room(folder, key, runtime.pipeline.total_rounds, edited)
        earlier = side_inputs_of_rounds(folder)
        self._files = files or FilesRead([])
        self._side_inputs = SideInputs(earlier.files if earlier else {}, edited)
        self._own_files = own_files_of_rounds(folder)
        stored = read_rounds(folder, key)
        self.metrics = stored["metrics"]
        # Columns of the metrics, by round. Round 0 is the policy that the run starts from.
        self.validation: dict[int, Row] = {}
        for number, answers in group_by(stored["evaluation"], "round").items():
            self.validation[number] = validation_figures(runtime.config.kind, answers)
            runtime.follow_curriculum(number, answers)
        self._held_back: set[Prompt] = set()
        if self.metrics:
            self._take_up_splits(stored["evaluation"])
        self.best_weights = restore_state(runtime, stages, folder, key, self.metrics, self.best_round)
        self._course = courses_of(key, self.metrics)[-1]
        if self.metrics:
            save_state(runtime, folder, len(self.metrics), self._course, self.best_weights)
            logger.info("Resuming after round %d of %d.", len(self.metrics), runtime.pipeline.total_rounds)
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
        if self._runtime.config.kind == "text":
            self._held_back = prompts_of(validation) | prompts_of(holdout)

    @property
    def best_round(self) -> int:
        """The latest of the rounds with the highest validation score."""
        score = self._runtime.config.score
        return max(self.validation, key=lambda number: (self.validation[number][score] or 0, number), default=0)

    def store(self, name: str, number: int, table: pa.Table) -> pa.Table:
        write_table(self._folder.round_table(name, number), name, table, self._key)
        if name == "tasks" and self._held_back:
            refuse_leak(self._held_back, table, self._folder)
        return table

    def store_validation(self, number: int, evaluation: pa.Table) -> None:
        answers = self.store("evaluation", number, evaluation).to_pylist()
        self.validation[number] = validation_figures(self._runtime.config.kind, answers)
        for source, level in self._runtime.follow_curriculum(number, answers).items():
            logger.info("The curriculum raises %s to level %d.", source, level)
        if self.best_round == number:
            self.best_weights = self._runtime.policy.weights()

    def history(self, number: int) -> pa.Table:
        return plateau_history(self.validation, number, self._runtime.config)

    def finish_round(self, number: int, metrics: pa.Table, seconds: float) -> None:
        """A round is finished once its metrics are written. A checkpoint that then fails can be rebuilt."""
        cost = {"round": number, "seconds": seconds, "peak_memory": peak_memory(self._runtime.device)}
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
        self._course = digest(self._course, self.metrics[-1])
        save_state(self._runtime, self._folder, number, self._course, self.best_weights)


def plateau_history(validation: Mapping[int, Row], number: int, config: Pipeline) -> pa.Table:
    """Leaves out a validation that was made only because a run ended there, so that extending it changes nothing."""
    every, (_, column) = config.evaluation.every, columns_of("history", config.kind)
    regular = {past: row[config.score] for past, row in validation.items() if past % every == 0 and past <= number}
    rows = ({"round": past, column: regular.get(past)} for past in sorted({*regular, number}))
    return check_table("history", make_table("history", rows, config.kind), f"round {number}")
