"""Tasks whose prompt leaves no room for an answer in the model's context.

Training skips them. A held-back one stays in its split and counts as wrong, so that no score is of the easy rows alone,
and so that every model and every prompt is scored on the same tasks.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict

from verigrad.envs.sources.task_file import TaskFile
from verigrad.model.renderer import PromptTooLongError, Renderer
from verigrad.problems.verifiers.verdict import malformed
from verigrad.types import Episode, Row, Task


def fits(renderer: Renderer, task: Task) -> bool:
    try:
        # A fixed prompt has not been measured yet.
        return renderer.room_for_prompts is None or len(renderer.prompt_ids(task)) <= renderer.room_for_prompts
    except PromptTooLongError:
        return False


def with_unasked(answers: Iterable[Row], tasks: Sequence[Task], round_number: int, samples: int) -> list[Row]:
    """These rows of the `evaluation` table, and then a wrong greedy answer and samples for each task that has none."""
    rows = list(answers)
    asked = {row["task_id"] for row in rows}
    verdict = asdict(malformed("The prompt is too long for the model, so it was not asked."))
    empty = vars(Episode((), (), round=round_number, completion="", stop_reason="long_prompt")) | verdict
    for task in tasks:
        if task["id"] not in asked:
            row = {**task, **empty, "task_id": task["id"]}
            rows.append(row | {"greedy": True})
            rows += [row | {"greedy": False, "sample": sample} for sample in range(samples)]
    return rows


def place_of(task: Task, files: Mapping[str, TaskFile]) -> str:
    """Its file and line, if it is from one of these files."""
    file = files.get(task["source"])
    if file and len(rows := file.rows_of(task)):
        return file.rows.place(int(rows[0]))
    return f"{task['source']}, task {task['id']}"
