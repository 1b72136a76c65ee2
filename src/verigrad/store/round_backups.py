"""Keep finished rounds out of DVC's reach.

`dvc exp run` and `dvc checkout` put `rounds/` back as dvc.lock has it, and `dvc repro` follows a change of settings.
So each finished round has a second name under `.work/`, as a hard link, and rounds that no longer fit are set aside.
"""

import logging
import shutil
from collections.abc import Mapping
from pathlib import Path

from verigrad.store.files import TableError, numbered_files, remove_files, replacing
from verigrad.store.parquet import key_of_rounds, read_table
from verigrad.store.run_folder import ROUND_TABLES, RunFolder
from verigrad.store.side_inputs import changed_side_input
from verigrad.util.hashing import digest, hash_file

logger = logging.getLogger(__name__)

# How many of the sets that are aside keep their checkpoints, which are large and can be rebuilt.
_WITH_CHECKPOINTS = 3
# With metrics last, since they mark a round as finished.
_TABLES = sorted((*ROUND_TABLES, "timings"), key=lambda name: name == "metrics")


def keep_round(folder: RunFolder, number: int) -> None:
    _link_rounds(folder, _mirror_of(folder), range(number if number > 1 else 0, number + 1))


def make_room(folder: RunFolder, key: str, rounds: int, stages: Mapping[str, str]) -> None:
    """Leave in the folder all the finished rounds that a run of `rounds` under `key` can go on from, and no others."""
    mirror = _mirror_of(folder)
    try:
        key_of_rounds(mirror)
    except TableError:
        # Damage reaches both names of a file, and a repair only the one in `rounds/`.
        _move_rounds(RunFolder(mirror.path), RunFolder(folder.set_aside / f"damaged-{_fingerprint(mirror)}"))

    def fits(stored: RunFolder) -> bool:
        is_alike = key_of_rounds(stored) in (None, key) and not changed_side_input(stored, stages)
        return is_alike and stored.finished_rounds() <= rounds

    if not (fits(mirror) and _agree(mirror, folder)):
        _set_aside(mirror, folder)
    if not fits(folder):
        logger.warning(
            "The %d stored rounds do not go with these settings. They are set aside in %s, and come back if theirs do.",
            folder.finished_rounds(),
            folder.set_aside,
        )
        _set_aside(folder, folder)
    candidates = [aside for aside in map(RunFolder, folder.set_aside.glob(f"{key}-*")) if fits(aside)]
    agreeing = (each for each in candidates if _agree(each, folder) and _agree(each, mirror))
    aside = max(agreeing, key=RunFolder.finished_rounds, default=None)
    if aside and aside.finished_rounds() > max(folder.finished_rounds(), mirror.finished_rounds()):
        _move_rounds(aside, mirror)
        remove_files(aside.path, [])
    for old in sorted(folder.set_aside.glob("*-*"), key=lambda path: path.stat().st_mtime)[:-_WITH_CHECKPOINTS]:
        RunFolder(old).remove_working_state()

    _refuse_lost_metrics(folder, max(folder.finished_rounds(), mirror.finished_rounds()))
    for stored in (folder, mirror):
        _clear_unfinished(stored)
    for source, target in [(mirror, folder), (folder, mirror)]:
        _link_rounds(source, target, range(source.finished_rounds() + 1))


def _mirror_of(folder: RunFolder) -> RunFolder:
    mirror = RunFolder(folder.mirror)
    mirror.checkpoints = folder.checkpoints
    return mirror


def _agree(one: RunFolder, other: RunFolder) -> bool:
    """Whether the rounds that both hold are the same ones."""
    ours, theirs = (numbered_files(stored.table_folder("metrics")) for stored in (one, other))
    return all(ours[number].read_bytes() == theirs[number].read_bytes() for number in ours.keys() & theirs.keys())


def _fingerprint(stored: RunFolder) -> str:
    return digest([hash_file(path).hex() for path in numbered_files(stored.table_folder("metrics")).values()])[:8]


def _set_aside(stored: RunFolder, folder: RunFolder) -> None:
    """Move rounds aside, under a name that only the very same rounds can have."""
    aside = RunFolder(folder.set_aside / f"{key_of_rounds(stored)}-{stored.finished_rounds()}-{_fingerprint(stored)}")
    _move_rounds(stored, aside)
    aside.path.touch()


def _move_rounds(source: RunFolder, target: RunFolder) -> None:
    """Move rounds and their checkpoints. The tables go last, so that after a kill the same move is made again."""
    for old, new in [
        (source.checkpoints, target.checkpoints),
        (source.table_folder("timings"), target.table_folder("timings")),
        (source.rounds, target.rounds),
    ]:
        if old.exists():
            shutil.rmtree(new, ignore_errors=True)
            new.parent.mkdir(parents=True, exist_ok=True)
            old.rename(new)


def _refuse_lost_metrics(folder: RunFolder, finished: int) -> None:
    """Raise if a finished round has lost its metrics. Only one round can be unfinished, so later tables show that."""
    if max(numbered_files(folder.table_folder("batch")), default=0) > finished + 1:
        read_table(folder.round_table("metrics", finished + 1), "metrics")


def _clear_unfinished(stored: RunFolder) -> None:
    finished = stored.finished_rounds()
    for name in _TABLES:
        for number, path in numbered_files(stored.table_folder(name)).items():
            if number > finished or not finished:
                path.unlink()
    for partial in stored.path.rglob(".*.partial"):
        partial.unlink()


def _link_rounds(source: RunFolder, target: RunFolder, numbers: range) -> None:
    for number in numbers:
        for name in _TABLES:
            old, new = source.round_table(name, number), target.round_table(name, number)
            if old.exists() and not new.exists():
                _link(old, new)


def _link(old: Path, new: Path) -> None:
    try:
        new.parent.mkdir(parents=True, exist_ok=True)
        new.hardlink_to(old)
    except OSError:
        # Not every file system has hard links.
        with replacing(new) as temporary:
            shutil.copyfile(old, temporary)
