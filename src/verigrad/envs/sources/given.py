"""Tasks that come with the answers to train on: a file of preference pairs, or a run's accepted rollouts."""

import functools
import json
import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from verigrad.config.text_settings import TextSettings
from verigrad.envs.formats.any_file import read_rows
from verigrad.envs.formats.limits import Allowance
from verigrad.envs.sources.conversations import (
    Messages,
    Turns,
    as_messages,
    as_transcript,
    final_reply,
    has_calls,
    read_messages,
    role_of,
    turns_in,
)
from verigrad.envs.sources.locate import locate, pin_files
from verigrad.envs.sources.row_reader import RowReader, for_table
from verigrad.problems.verifiers.cells import RowError, as_text, plain_name
from verigrad.store.files import read_json
from verigrad.store.parquet import read_table
from verigrad.store.run_folder import RunFolder
from verigrad.store.tables import as_first_stored
from verigrad.types import Row, Task
from verigrad.util.errors import InputError
from verigrad.util.hashing import digest

logger = logging.getLogger(__name__)

_PROMPT_NAMES = ("prompt", "question")
_SIDES = ("chosen", "rejected")
_OTHER_CHAT = re.compile(r"""\[?\{['"](?:role|content|from|value)['"]:""")
_DECIDE_IDS = {
    "model": ("name", "revision"),
    "prompt": ("system", "chat", "question", "template_options"),
    "episodes": ("tools", "environment"),
}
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
            if _is_useless(task):
                useless.append(f"{file.path}:{number}")
    if len(useless) == len(tasks):
        raise InputError(f"{name}: has no pair of two different answers that are not empty.")
    if useless:
        cause = "a side is empty, or the two are the same, so the pair is dropped"
        logger.warning("%s: %s. Rows like this: %s of %s.", useless[0], cause, f"{len(useless):,}", f"{len(tasks):,}")
    return tasks


def _is_useless(pair: Task) -> bool:
    if pair.get("given_episodes"):
        chosen, rejected = (side["transcript"] for side in json.loads(pair["given_episodes"]))
        return chosen == rejected or not all(has_calls(side) or final_reply(side) for side in (chosen, rejected))
    return not all(pair["given"]) or len(set(pair["given"])) == 1


def _header_score(cells: Sequence[str]) -> int:
    return len({plain_name(cell) for cell in cells if len(cell) < 200} & {*_PROMPT_NAMES, *_SIDES})


def _pair(row: dict[str, Any]) -> Task:
    needed = f"Pairs need prompt, chosen and rejected, and the columns are: {', '.join(row)}."
    for side in _SIDES:
        if side not in row:
            raise RowError(f"there is no column '{side}'. {needed}")
    column = next((name for name in _PROMPT_NAMES if name in row), None)
    asked = row[column] if column else None
    written = [turns_in([cell] if isinstance(cell, dict) else cell) or [] for cell in (asked, *map(row.get, _SIDES))]
    transcripts: list[Messages] = []
    if any(map(has_calls, written)):
        prompt, transcripts = _parted(*(_conversation(asked, side, row[side]) for side in _SIDES))
        chosen, rejected = map(final_reply, transcripts)
    else:
        (before, chosen), (also_before, rejected) = (_side(side, row[side]) for side in _SIDES)
        if chosen and rejected and before != also_before:
            raise RowError("the two sides differ before their last message, so they do not answer one prompt.")
        prompt = _whole_prompt(asked, before or also_before)
    if not prompt:
        raise RowError("the prompt is empty." if column else f"there is no column 'prompt'. {needed}")
    if prompt[-1]["role"] != "user":
        raise RowError("the prompt does not end with a user's message.")
    system = as_text(row.get("system"))
    if system and prompt[0]["role"] != "system":
        prompt = [{"role": "system", "content": system}, *prompt]
    task: Task = for_table(_READER.read({"prompt": prompt, "category": row.get("category")}) | {"row": None})
    task |= {"id": digest(prompt, chosen, rejected), "answer": chosen, "given": [chosen, rejected]}
    if any(len(transcript) > 1 or has_calls(transcript) for transcript in transcripts):
        episodes = json.dumps([{"transcript": transcript} for transcript in transcripts])
        task |= {"id": digest(prompt, episodes), "given_episodes": episodes}
    return task


def _conversation(asked: Any, name: str, value: Any) -> Messages:
    """The prompt and one side of a pair with calls, which are read together since a result needs its call."""
    side: Turns = turns_in([value] if isinstance(value, dict) else value) or [
        {"role": "assistant", "content": _side(name, value)[1]}
    ]
    is_whole = role_of(side[0]) in ("system", "user")
    prompt = [] if is_whole else turns_in(asked) or _whole_prompt(asked, [])
    try:
        return read_messages([*prompt, *side])
    except RowError as error:
        raise RowError(f"in the conversation of '{name}', {error}") from error


def _parted(chosen: Messages, rejected: Messages) -> tuple[Messages, list[Messages]]:
    """The prompt, through the last user's message that both sides share, and what follows it on each side.

    Calls that the sides share stay in both. They are as likely on one side as on the other, so they cancel.
    """
    shared = 0
    while shared < min(len(chosen), len(rejected)) - 1 and chosen[shared] == rejected[shared]:
        shared += 1
    if chosen[shared] != rejected[shared] and {chosen[shared]["role"], rejected[shared]["role"]} != {"assistant"}:
        raise RowError("the two sides first differ in a message that is not the assistant's, so neither is better.")
    start = max((place + 1 for place in range(shared) if chosen[place]["role"] == "user"), default=0)
    if not start:
        raise RowError("the two sides share no user's message, so they do not answer one prompt.")
    return chosen[:start], [as_transcript(side[start:]) for side in (chosen, rejected)]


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


def accepted_rollouts(folder: RunFolder, rounds: int, most: int | None = None, *, with_ids: bool = True) -> list[Task]:
    """Each task that was answered right in the first `rounds`, with the first `most` of its distinct right answers.

    Episodes are in `given_episodes` too. Their ids are of use only to a run that would write the same prompts.
    """
    found: dict[str, tuple[Task, dict[Any, Row]]] = {}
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
                _, answers = found.setdefault(task["id"], (task, {}))
                key = row["transcript"] and (tuple(row["completion_ids"]) if with_ids else row["transcript"])
                if most is None or len(answers) < most:
                    answers.setdefault(key or row["completion"].strip(), _as_given(row, with_ids=with_ids))
    return [_with_answers(task, list(answers.values())) for task, answers in found.values()]


def _as_given(rollout: Row, *, with_ids: bool) -> Row:
    """A rollout's last text, and its entry of `given_episodes` if it is an episode."""
    episode = None
    if rollout["transcript"]:
        ids = {name: rollout[name] for name in ("completion_ids", "sampled") if with_ids}
        episode = {"transcript": json.loads(rollout["transcript"]), **ids}
    return {"text": rollout["completion"].strip(), "episode": episode}


def _with_answers(task: Task, answers: Sequence[Row]) -> Task:
    task = task | {"given": [answer["text"] for answer in answers]}
    if any(answer["episode"] for answer in answers):
        episodes = [
            answer["episode"] or {"transcript": [{"role": "assistant", "content": answer["text"]}]}
            for answer in answers
        ]
        task["given_episodes"] = json.dumps(episodes)
    return task


def prompts_alike(folder: RunFolder, config: TextSettings) -> bool:
    """Whether a run had this pipeline's model and way of prompting, so that its token ids mean the same here."""
    stored, own = read_json(folder.config)["config"], config.model_dump(mode="json")
    return all(
        stored.get(section, {}).get(key) == own[section][key] for section, keys in _DECIDE_IDS.items() for key in keys
    )


def pin_rollouts(run: str) -> str:
    folder = RunFolder.existing(Path(run))
    if "environment" in read_json(folder.config)["config"]:
        raise InputError(f"{run}: is a run in an environment, so it has no answers to train on.")
    accepted = accepted_rollouts(folder, folder.finished_rounds())
    if not accepted:
        raise InputError(f"{run}: has no finished round with a sampled answer that was right.")
    return digest(as_first_stored(accepted))
