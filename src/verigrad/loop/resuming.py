"""Whether a plan may go on from the rounds in a folder, and the splits that it then keeps."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa

from verigrad.loop.plan import Plan, differences
from verigrad.store.files import DamagedError, TableError, read_json
from verigrad.store.parquet import key_of, key_of_rounds, read_table, read_whole_table, write_table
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
    stored = side_inputs_of_rounds(folder) if _goes_on(plan, folder) else None
    if stored and (missing := missing_files(stored.files)):
        raise OtherRunError(f"{folder.path}: its rounds were trained with {missing[0]}, which is missing. {_PUT_BACK}")


def split_for(plan: Plan, folder: RunFolder, name: str) -> pa.Table:
    """A run with finished rounds keeps the one that it has, since other code might draw other tasks."""
    path, goes_on = folder.split(name), _goes_on(plan, folder)
    if goes_on and path.exists():
        # A damaged one is drawn again.
        with suppress(TableError):
            if key_of(stored := read_table(path, "split")) == plan.split_key(name):
                return stored
    drawn = plan.kind.draw_split(name)
    held_back = plan.kind.prompts_of(drawn)
    if goes_on and name != "examples" and held_back:
        refuse_leak(held_back, plan.kind.prompts_of(read_whole_table(folder, "tasks")), folder)
    return drawn


def write_splits(plan: Plan, folder: RunFolder) -> None:
    splits = {name: split_for(plan, folder, name) for name in ("examples", "validation", "holdout")}
    for name, tasks in splits.items():
        write_table(folder.split(name), "split", tasks, plan.split_key(name))


def refuse_leak(
    held_back: set[tuple[str, str | None]], trained_on: set[tuple[str, str | None]], folder: RunFolder
) -> None:
    """One code never puts a question in two splits, but a run's splits and its rounds may come from two."""
    if leaked := held_back & trained_on:
        raise InputError(
            f"{folder.path}: the question {min(question for question, _ in leaked)!r:.80} would be both trained on and "
            "held back, since the code that draws tasks has changed. Go back to that code, or start in another folder."
        )


def _goes_on(plan: Plan, folder: RunFolder) -> bool:
    """Whether the plan's training can go on from what the folder holds."""
    return not changed_side_input(folder) and _stored_key(folder) == plan.key("train")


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
