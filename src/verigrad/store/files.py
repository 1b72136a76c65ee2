"""Write files whole or not at all, each with its format version."""

import csv
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from verigrad.util.errors import InputError, RunError
from verigrad.util.hashing import digest

FORMAT_VERSION = 1

# The JSON files that hold a run's results. Each is written with a checksum, and has had these keys in every release.
_RESULT_KEYS = {
    "config.json": ("pipeline", "config", "parent", "inputs", "task_code"),
    "training.json": ("key", "rounds", "planned_rounds", "stop_reason", "best_round"),
    "summary.json": ("pipeline", "kind", "status", "rounds", "baseline", "final", "gain"),
    "lineage.json": ("pipeline", "policy", "round", "config", "code"),
    "baseline.json": ("seconds_per_answer",),
    "trained.json": ("seconds_per_answer",),
    "promotion.json": (),
}
REBUILD = "Run its pipeline again to rebuild it, or restore it with `dvc checkout --force`."


class DamagedError(InputError):
    """A stored file is missing, or is no longer as verigrad wrote it."""


class TableError(InputError):
    """A table is unreadable, or breaks its schema."""


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary name to write to, which becomes `path` if nothing goes wrong."""
    # Readers of a Parquet folder skip names that start with a dot.
    temporary = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary
            _flush(temporary)
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise _write_error(path, error) from error


@contextmanager
def replacing_folder(path: Path) -> Iterator[Path]:
    """A temporary folder to fill, which becomes `path` if nothing goes wrong. Other files in `path` are kept."""
    staged = path.with_name(f".{path.name}.staged")
    try:
        shutil.rmtree(staged, ignore_errors=True)
        staged.mkdir(parents=True)
        yield staged
        written = [staged / name for name in files_in(staged)]
        for file in written:
            _flush(file)
        if path.is_dir() and any(path.iterdir()):
            for file in written:
                target = path / file.relative_to(staged)
                target.parent.mkdir(exist_ok=True)
                file.replace(target)
        else:
            staged.rename(path)
    except (OSError, SafetensorError) as error:
        raise _write_error(path, error) from error
    finally:
        shutil.rmtree(staged, ignore_errors=True)


def files_in(folder: Path) -> list[str]:
    """The paths of all files and links below a folder, relative to it and in order."""
    found = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(path.relative_to(folder).as_posix() for path in found)


def remove_files(folder: Path, names: Iterable[str]) -> None:
    """Delete the named files, and then the folder and those in it if that leaves them empty."""
    for name in names:
        (folder / name).unlink(missing_ok=True)
    for inner, _, _ in os.walk(folder, topdown=False):
        with suppress(OSError):
            Path(inner).rmdir()


def _flush(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def _write_error(path: Path, error: Exception) -> RunError:
    cause = os.strerror(error.errno) if isinstance(error, OSError) and error.errno else str(error)
    return RunError(f"{path}: cannot be written: {cause}. What was finished is kept: mend that, and run it again.")


@contextmanager
def holding(lock_path: Path, busy: str, wait: float = 0) -> Iterator[None]:
    """Hold a lock, or raise `busy`. The system releases it when its process ends, however that happens."""
    try:
        lock_path.parent.mkdir(parents=True, exist_ok=True)
        held = FileLock(lock_path).acquire(timeout=wait)
    except Timeout as error:
        raise InputError(busy) from error
    except OSError as error:
        raise InputError(f"{lock_path.parents[1]}: cannot be used as a run folder: {error.strerror}.") from error
    with held:
        yield


def numbered_files(folder: Path) -> dict[int, Path]:
    """Files such as 0000012.parquet, in order."""
    return {int(path.stem): path for path in sorted(folder.glob("[0-9]" * 7 + ".*")) if path.stem.isdigit()}


def write_text(path: Path, text: str) -> None:
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def write_csv(path: Path, columns: Sequence[str], rows: Iterable[dict[str, Any]]) -> None:
    """Write these columns of the rows. A cell that a row lacks is left empty."""
    with replacing(path) as temporary, temporary.open("w", encoding="utf-8") as file:
        writer = csv.DictWriter(file, columns, extrasaction="ignore", lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


def check_format_version(found: object, path: Path) -> None:
    """Refuse a file of an unknown format. Call it before any other check, since a newer file may fail them all."""
    if found is None:
        raise DamagedError(f"{path}: has no format version, so it is damaged, or verigrad did not write it. {REBUILD}")
    if not re.fullmatch(r"[1-9][0-9]{0,8}", str(found)):
        raise DamagedError(f"{path}: has format version {found!r:.40}, which no verigrad writes. {REBUILD}")
    if int(str(found)) > FORMAT_VERSION:
        raise InputError(
            f"{path}: has format version {found}, and this verigrad reads up to {FORMAT_VERSION}. Upgrade verigrad."
        )


def write_json(path: Path, content: dict[str, Any]) -> None:
    if path.name in _RESULT_KEYS:
        # Of the content as it will be read, when every key is text.
        content = content | {"checksum": digest(json.loads(json.dumps(content)))}
    write_text(path, json.dumps({"format_version": FORMAT_VERSION, **content}, indent=2, allow_nan=False) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError as error:
        raise DamagedError(f"{path}: is missing. {REBUILD}") from error
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}.") from error
    except ValueError as error:
        raise DamagedError(f"{path}: is not valid JSON: {error}. {REBUILD}") from error
    check_format_version(content.pop("format_version", None) if isinstance(content, dict) else None, path)
    checksum = content.pop("checksum", None)
    if missing := [key for key in _RESULT_KEYS.get(path.name, ()) if key not in content]:
        raise DamagedError(f"{path}: is damaged: it has no '{missing[0]}'. {REBUILD}")
    if checksum not in (None, digest(content)):
        raise DamagedError(f"{path}: is damaged or was edited: its checksum does not match. {REBUILD}")
    return dict(content)


def refuse_foreign_report(record: Path, others: Iterable[Path]) -> None:
    """Refuse to replace anything but an earlier report, which is known by its JSON `record`."""
    with suppress(DamagedError):
        read_json(record)
        return
    if taken := [path for path in (record, *others) if path.exists()]:
        raise InputError(f"{taken[0]}: would be replaced, and is not part of a report that verigrad wrote. Move it.")
