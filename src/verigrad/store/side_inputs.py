"""What a stored result depends on besides its plan: files that the user's code read, and stages that were edited."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from verigrad.store.files import read_json
from verigrad.store.parquet import note_of, read_table
from verigrad.store.run_folder import RunFolder
from verigrad.store.schemas import TableError
from verigrad.util.hashing import hash_file
from verigrad.util.user_code.own_files import OwnFiles


class SideInputs(NamedTuple):
    """The hashes of files and of edited stages, by path from the workspace."""

    files: dict[str, str]
    stages: dict[str, str]


def side_inputs_of_rounds(folder: RunFolder) -> SideInputs | None:
    """The side inputs of all rounds so far, which the last one's metrics note. Release 0.1.0 noted none."""
    finished = folder.finished_rounds()
    if not finished:
        return None
    note = note_of(read_table(folder.round_table("metrics", finished), "metrics"))
    return SideInputs(**note) if note else None


def own_files_of_rounds(folder: RunFolder) -> dict[str, str]:
    """The files that the code made and then read. They are noted with the timings, as a warm cache changes which."""
    with suppress(TableError):
        return dict(note_of(read_table(folder.round_table("timings", folder.finished_rounds()), "timings")) or {})
    return {}


def files_read_for(folder: RunFolder, scores: Path) -> dict[str, str]:
    """The files that the user's code read while a hold-out table was scored."""
    path = folder.timing_of(scores)
    return dict(read_json(path).get("files_read", {})) if path.exists() else {}


def changed_files(files: Mapping[str, str]) -> list[str]:
    """The files that no longer have their hashes. A missing one is not among them, since a clone may well lack it."""
    changed = [name for name, pin in files.items() if pin_file(name) not in (pin, None)]
    return sorted(name for name in changed if not OwnFiles().is_rewritten(name))


def missing_files(files: Mapping[str, str]) -> list[str]:
    return [name for name in files if not Path(name).is_file() and not OwnFiles().was_written(name)]


def edited_own_files(files: Mapping[str, str]) -> list[str]:
    """The files that somebody else has changed since the code made them."""
    own = OwnFiles()
    return changed_files({name: pin for name, pin in files.items() if own.was_written(name) and not own.is_own(name)})


def changed_side_input(folder: RunFolder, stages: Mapping[str, str] | None = None) -> str | None:
    """The first side input that is no longer as the finished rounds had it. Stages count only if they are given."""
    stored = side_inputs_of_rounds(folder)
    if stored is None:
        return None
    edited = [] if stages is None else sorted(name for name, _ in stored.stages.items() ^ stages.items())
    return next(iter([*changed_files(stored.files), *edited_own_files(own_files_of_rounds(folder)), *edited]), None)


def changed_inputs(folder: RunFolder) -> list[str]:
    """The files that were read for the rounds or for the scores, and have changed."""
    stored = side_inputs_of_rounds(folder)
    read = [
        stored.files if stored else {},
        files_read_for(folder, folder.baseline),
        files_read_for(folder, folder.trained),
    ]
    return [name for files in read for name in changed_files(files)] + edited_own_files(own_files_of_rounds(folder))


def pin_file(name: str) -> str | None:
    try:
        return hash_file(Path(name)).hex()[:16]
    except OSError:
        return None
