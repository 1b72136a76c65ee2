"""A task file for `episodes.environment`, whose rows may all ask one thing and differ in what `reset` is given."""

import json
from collections.abc import Collection

import numpy as np

from verigrad.envs.episodes.opening import with_row_key
from verigrad.envs.sources.row_reader import content_key, whole_prompt
from verigrad.envs.sources.task_file import Shares, TaskFile
from verigrad.envs.sources.task_rows import TaskRows
from verigrad.types import Task


class EnvironmentRows(TaskFile):
    """Rows that share a question are split, and found to repeat, by that and by the cells that `reset` reads."""

    def __init__(self, name: str, rows: TaskRows, id_prefix: str, shares: Shares, for_reset: Collection[str]) -> None:
        _, inverse, counts = np.unique(np.frombuffer(bytes(rows.keys), ">u8"), return_inverse=True, return_counts=True)
        self._is_shared = counts[inverse] > 1
        for index in np.flatnonzero(self._is_shared).tolist():
            task = rows[index]
            asked = whole_prompt(task["question"], task["messages"])
            cells = {column: cell for column, cell in task["row"].items() if column in for_reset}
            whole = asked + json.dumps(cells, sort_keys=True, default=str)
            rows.keys[8 * index : 8 * index + 8] = content_key(whole)
            rows.questions[index] = hash(whole)
        super().__init__(name, rows, id_prefix, shares)

    def task(self, index: int) -> Task:
        task = super().task(index)
        task["row"] = with_row_key(task["row"], int(self.keys[index]))
        has_own_id = self.rows[index]["id"] and self._keeps_id[index]
        return task | {"id": f"{self.keys[index]:016x}"} if self._is_shared[index] and not has_own_id else task
