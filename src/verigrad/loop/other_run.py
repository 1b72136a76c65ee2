"""Whether the rounds in a folder are those of a plan."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from verigrad.loop.identity import differences, flatten
from verigrad.loop.plan import Plan
from verigrad.store.files import DamagedError, read_json
from verigrad.store.run_folder import RunFolder, adapter_files, refuse_foreign_dvc_file
from verigrad.util.errors import InputError


class OtherRunError(InputError):
    """A folder holds rounds that the plan cannot go on from."""


def refuse_other_run(plan: Plan, folder: RunFolder, stages: Mapping[str, str] | None = None) -> None:
    """Raise unless the folder is free, holds no finished round, or holds this very run."""
    folder.refuse_foreign_files()
    if not folder.is_run():
        refuse_foreign_dvc_file(folder)
    advice = "Choose another folder with --out, or delete this one."
    key = _stored_key(folder)
    if key is None and any(map(adapter_files, folder.adapters.values())):
        raise OtherRunError(f"{folder.path}: holds an adapter, but not the rounds that it came from. {advice}")
    if key not in (None, plan.key("train")):
        raise OtherRunError(f"{folder.path}: holds a run with other settings ({_changes(plan, folder)}). {advice}")
    if changed := _changed_side_input(folder, stages):
        raise OtherRunError(
            f"{folder.path}: its rounds were trained with another {changed} than this run would use. "
            "Put that back, choose another folder with --out, or delete this one."
        )
    finished = max(folder.finished_rounds(), _readable(folder.training).get("rounds", 0))
    if finished > (now := plan.config.total_rounds):
        raise OtherRunError(f"{folder.path}: holds {finished} finished rounds, and rounds is now {now}. {advice}")
    if _readable(folder.training).get("planned_rounds") != now:
        refuse_missing_input(plan, folder)


def refuse_missing_input(plan: Plan, folder: RunFolder) -> None:
    """Stored results stand without a file that was read for them, but none is added, since the reward may differ."""
    if not folder.finished_rounds() or key_of_training(folder) != plan.key("train"):
        return
    from verigrad.store.side_inputs import missing_files, side_inputs_of_rounds

    stored = side_inputs_of_rounds(folder)
    if stored and (missing := missing_files(stored.files)):
        raise OtherRunError(
            f"{folder.path}: its rounds were trained with {missing[0]}, which is missing. "
            "Put that back, choose another folder with --out, or delete this one."
        )


def key_of_training(folder: RunFolder) -> str | None:
    """The key under which training can go on from what the folder holds."""
    return None if _changed_side_input(folder, None) else _stored_key(folder)


def _changed_side_input(folder: RunFolder, stages: Mapping[str, str] | None) -> str | None:
    if not folder.finished_rounds():
        return None
    from verigrad.store.side_inputs import changed_side_input

    return changed_side_input(folder, stages)


def _stored_key(folder: RunFolder) -> str | None:
    """From the results themselves: `dvc repro` may have written a new plan beside old ones."""
    if training := _readable(folder.training):
        return str(training["key"])
    if not folder.finished_rounds():
        return None
    from verigrad.store.stored_rounds import key_of_rounds

    return key_of_rounds(folder)


def _readable(path: Path) -> dict[str, Any]:
    """Nothing for a file that is missing or damaged, since the run will write it again."""
    with suppress(DamagedError):
        return read_json(path)
    return {}


def _changes(plan: Plan, folder: RunFolder) -> str:
    wanted = flatten(plan.concern("train"))
    stored = flatten(_readable(folder.plan("train"))) or wanted
    # A key that is newer than the run is no change while it has its default.
    known = (stored.keys() | flatten(plan.identity("train")).keys()) - {"rounds", "task_code"}
    sections = tuple(f"{key}." for key in known)
    changeable = {key: value for key, value in wanted.items() if key in known or key.startswith(sections)}
    return differences(stored, changeable) or "those of an earlier plan"
