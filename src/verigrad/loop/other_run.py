"""Refuse a folder whose rounds are not those of a plan."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from verigrad.loop.plan import Plan, differences
from verigrad.store.files import DamagedError, read_json
from verigrad.store.parquet import key_of_rounds
from verigrad.store.run_folder import RunFolder, adapter_files, refuse_foreign_dvc_file
from verigrad.store.side_inputs import changed_side_input, missing_files, side_inputs_of_rounds
from verigrad.util.errors import InputError

_ADVICE = "Choose another folder with --out, or delete this one."
_PUT_BACK = "Put that back, choose another folder with --out, or delete this one."


class OtherRunError(InputError):
    """A folder holds rounds that the plan cannot go on from."""


def other_settings(folder: RunFolder, changes: str) -> OtherRunError:
    changes = changes or "those of an earlier plan"
    return OtherRunError(f"{folder.path}: holds a run with other settings ({changes}). {_ADVICE}")


def refuse_other_run(plan: Plan, folder: RunFolder, stages: Mapping[str, str] | None = None) -> None:
    """Raise unless the folder is free, holds no finished round, or holds this very run."""
    folder.refuse_foreign_files()
    if not folder.is_run():
        refuse_foreign_dvc_file(folder)
    key = _stored_key(folder)
    if key is None and any(map(adapter_files, folder.adapters.values())):
        raise OtherRunError(f"{folder.path}: holds an adapter, but not the rounds that it came from. {_ADVICE}")
    if key not in (None, plan.key("train")):
        wanted = {name: value for name, value in plan.identity("train").items() if name != "rounds"}
        raise other_settings(folder, differences(_readable(folder.plan("train")) or wanted, wanted))
    if changed := changed_side_input(folder, stages):
        raise OtherRunError(
            f"{folder.path}: its rounds were trained with another {changed} than this run would use. {_PUT_BACK}"
        )
    finished = max(folder.finished_rounds(), _readable(folder.training).get("rounds", 0))
    now = plan.config.total_rounds
    if finished > now:
        raise OtherRunError(f"{folder.path}: holds {finished} finished rounds, and rounds is now {now}. {_ADVICE}")
    if _readable(folder.training).get("planned_rounds") != now:
        refuse_missing_input(plan, folder)


def refuse_missing_input(plan: Plan, folder: RunFolder) -> None:
    """Raise if a file that was read for the stored rounds is gone, since more rounds might be rewarded otherwise."""
    stored = side_inputs_of_rounds(folder) if key_of_training(folder) == plan.key("train") else None
    if stored and (missing := missing_files(stored.files)):
        raise OtherRunError(f"{folder.path}: its rounds were trained with {missing[0]}, which is missing. {_PUT_BACK}")


def key_of_training(folder: RunFolder) -> str | None:
    """The key under which training can go on from what the folder holds."""
    return None if changed_side_input(folder) else _stored_key(folder)


def keys_of_rounds(folder: RunFolder) -> list[str]:
    """The keys of all the rounds that a folder has: first those in place, and then those out of DVC's reach."""
    keys = []
    for rounds in (folder, RunFolder(folder.mirror)):
        # Damage is reported once the run reads its rounds.
        with suppress(InputError):
            keys.append(_stored_key(rounds))
    keys += sorted(path.name.partition("-")[0] for path in folder.set_aside.glob("*-*"))
    return [key for key in dict.fromkeys(keys) if key]


def _stored_key(folder: RunFolder) -> str | None:
    """Read the key from the results themselves, since `dvc repro` may have written a new plan beside old ones."""
    training = _readable(folder.training)
    return str(training["key"]) if training else key_of_rounds(folder)


def _readable(path: Path) -> dict[str, Any]:
    """Read a JSON file. One that is missing or damaged counts as empty, since the run will write it again."""
    with suppress(DamagedError):
        return read_json(path)
    return {}
