"""What a stored result depends on besides its plan: files that the user's code read, and stages that were edited."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from verigrad.hashing import hash_file
from verigrad.store.files import read_json
from verigrad.store.parquet import note_of, read_table
from verigrad.store.run_folder import RunFolder

# Files that the user's code has written, one a line. For the whole workspace, since its runs may share a cache.
_WRITTEN = Path(".work/written-by-user-code.jsonl")


class SideInputs(NamedTuple):
    """Hashes, by path from the workspace."""

    files: dict[str, str]
    stages: dict[str, str]


def side_inputs_of_rounds(folder: RunFolder) -> SideInputs | None:
    """Each round's metrics note those of all rounds so far. Release 0.1.0 noted none."""
    if not (finished := folder.finished_rounds()):
        return None
    note = note_of(read_table(folder.round_table("metrics", finished), "metrics"))
    return SideInputs(**note) if note else None


def files_read_for(folder: RunFolder, scores: Path) -> dict[str, str]:
    """Those that the user's code read while a hold-out table was scored."""
    path = folder.timing_of(scores)
    return dict(read_json(path).get("files_read", {})) if path.exists() else {}


def changed_files(files: Mapping[str, str]) -> list[str]:
    changed = [name for name, pin in files.items() if pin_file(name) != pin]
    return sorted(set(changed) - written_files()) if changed else []


def changed_side_input(folder: RunFolder, stages: Mapping[str, str] | None = None) -> str | None:
    """The first that is no longer as the finished rounds had it. Stages count only if they are given."""
    if (stored := side_inputs_of_rounds(folder)) is None:
        return None
    edited = [] if stages is None else sorted(name for name, _ in stored.stages.items() ^ stages.items())
    return next(iter([*changed_files(stored.files), *edited]), None)


def has_changed_inputs(folder: RunFolder) -> bool:
    """Whether a file that was read for the rounds or for the scores has changed."""
    scored = (files_read_for(folder, scores) for scores in (folder.baseline, folder.trained))
    return bool(changed_side_input(folder)) or any(map(changed_files, scored))


def pin_file(name: str) -> str | None:
    try:
        return hash_file(Path(name)).hex()[:16]
    except OSError:
        return None


def written_files() -> set[str]:
    lines = _WRITTEN.read_text().splitlines() if _WRITTEN.exists() else []
    return {json.loads(line) for line in lines if line.endswith('"')}


def note_written(name: str) -> None:
    """At once, so that after a kill a cache is not taken for an input that has changed."""
    _WRITTEN.parent.mkdir(exist_ok=True)
    with _WRITTEN.open("a") as file:
        file.write(json.dumps(name) + "\n")
