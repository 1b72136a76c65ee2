"""Tasks that come with the answers to train on: a file of preference pairs, or a run's accepted rollouts."""

import functools
import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from verigrad.envs.formats.any_file import read_rows
from verigrad.envs.formats.limits import Allowance
from verigrad.envs.sources.locate import locate, pin_files
from verigrad.envs.sources.row_reader import Messages, RowReader, as_messages, for_table
from verigrad.problems.verifiers.cells import RowError, as_text, plain_name
from verigrad.store.files import read_json
from verigrad.store.parquet import read_table
from verigrad.store.run_folder import RunFolder
from verigrad.store.tables import as_first_stored
from verigrad.types import Task
from verigrad.util.errors import InputError
from verigrad.util.hashing import digest

logger = logging.getLogger(__name__)

_PROMPT_NAMES = ("prompt", "question")
_SIDES = ("chosen", "rejected")
_OTHER_CHAT = re.compile(r"""\[?\{['"](?:role|content|from|value)['"]:""")
_READER = RowReader({"question": "prompt"}, "pairs")


def read_pairs(name: str) -> Sequence[Task]:
    """Read a file of preference pairs, unless it is unchanged. A task's `given` has its chosen and rejected answer."""
    return _read_pairs(name, pin_files(locate(name, None)))


@functools.lru_cache(maxsize=2)
def _read_pairs(name: str, pin: str) -> list[Task]:
    files = locate(name, None)
    tasks, useless = [], []
    allowance = Allowance(file.path for file in files)
    for file in [file for file in files if (file.split or "").startswith("train")] or files:
        for number, row in read_rows(file.path, _header_score, allowance=allowance):
            if not any(map(as_text, row.values())):
                continue
            try:
                task = _pair({plain_name(column): value for column, value in row.items()})
            except RowError as error:
                raise InputError(f"{file.path}:{number}: {error}") from error
            tasks.append(task)
            if not all(task["given"]) or len(set(task["given"])) == 1:
                useless.append(f"{file.path}:{number}")
    if len(useless) == len(tasks):
        raise InputError(f"{name}: has no pair of two different answers that are not empty.")
    if useless:
        cause = "a side is empty, or the two are the same, so the pair is dropped"
        logger.warning("%s: %s. Rows like this: %s of %s.", useless[0], cause, f"{len(useless):,}", f"{len(tasks):,}")
    return tasks


def _header_score(cells: Sequence[str]) -> int:
    return len({plain_name(cell) for cell in cells if len(cell) < 200} & {*_PROMPT_NAMES, *_SIDES})


def _pair(row: dict[str, Any]) -> Task:
    needed = f"Pairs need prompt, chosen and rejected, and the columns are: {', '.join(row)}."
    for side in _SIDES:
        if side not in row:
            raise RowError(f"there is no column '{side}'. {needed}")
    (before, chosen), (also_before, rejected) = (_side(side, row[side]) for side in _SIDES)
    if chosen and rejected and before != also_before:
        raise RowError("the two sides differ before their last message, so they do not answer one prompt.")
    column = next((name for name in _PROMPT_NAMES if name in row), None)
    prompt = _whole_prompt(row[column] if column else None, before or also_before)
    if not prompt:
        raise RowError("the prompt is empty." if column else f"there is no column 'prompt'. {needed}")
    if prompt[-1]["role"] != "user":
        raise RowError("the prompt does not end with a user's message.")
    system = as_text(row.get("system"))
    if system and prompt[0]["role"] != "system":
        prompt = [{"role": "system", "content": system}, *prompt]
    task: Task = _READER.read({"prompt": prompt, "category": row.get("category")}) | {"row": None}
    return for_table(task) | {"id": digest(prompt, chosen, rejected), "answer": chosen, "given": [chosen, rejected]}


def _side(name: str, value: Any) -> tuple[Messages, str]:
    """Any messages before the answer, and the answer."""
    if turns := as_messages([value] if isinstance(value, dict) else value):
        if turns[-1]["role"] != "assistant":
            raise RowError(f"'{name}' does not end with the assistant's message.")
        return turns[:-1], turns[-1]["content"]
    text = as_text(value)
    if (value and isinstance(value, list | dict)) or _OTHER_CHAT.match(text):
        raise RowError(f"'{name}' should be text, or messages with a role and content, not {text!r:.60}.")
    return [], "" if value in ([], {}) else text


def _whole_prompt(prompt: Any, in_sides: Messages) -> Messages:
    """Join a pair's prompt with the turns in its sides. Some sets repeat the prompt there, and others go on from it."""
    turns = as_messages(prompt)
    if not turns and ((prompt and isinstance(prompt, list | dict)) or _OTHER_CHAT.match(as_text(prompt))):
        raise RowError(f"the prompt should be text, or messages with a role and content, not {prompt!r:.60}.")
    turns = turns or ([{"role": "user", "content": as_text(prompt)}] if prompt != [] and as_text(prompt) else [])
    return in_sides if in_sides and in_sides[0]["role"] != "assistant" else [*turns, *in_sides]


def accepted_rollouts(folder: RunFolder, rounds: int) -> list[Task]:
    """Each task that was answered right in the first `rounds`, with its distinct right answers in `given`."""
    found: dict[str, Task] = {}
    for number in range(1, rounds + 1):
        tasks, rollouts, verdicts = (
            read_table(folder.round_table(name, number), name).to_pylist() for name in ("tasks", "rollouts", "verdicts")
        )
        sampled = {task.pop("group"): task for task in tasks if task.pop("round") and task["given"] is None}
        right = {(row["group"], row["sample"]) for row in verdicts if row["correct"]}
        for row in rollouts:
            # One that was cut off would teach the model to stop in the middle.
            if row["group"] in sampled and (row["group"], row["sample"]) in right and row["stop_reason"] != "length":
                task = sampled[row["group"]]
                given = found.setdefault(task["id"], task | {"given": []})["given"]
                if row["completion"].strip() not in given:
                    given.append(row["completion"].strip())
    return list(found.values())


def pin_rollouts(run: str) -> str:
    folder = RunFolder.existing(Path(run))
    if "environment" in read_json(folder.config)["config"]:
        raise InputError(f"{run}: is a run in an environment, so it has no answers to train on.")
    accepted = accepted_rollouts(folder, folder.finished_rounds())
    if not accepted:
        raise InputError(f"{run}: has no finished round with a sampled answer that was right.")
    return digest(as_first_stored(accepted))
