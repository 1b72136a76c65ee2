"""Write files whole or not at all, each with its format version."""

import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from verigrad.errors import InputError, RunError

FORMAT_VERSION = 1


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
    """A temporary folder to fill, which becomes `path` if nothing goes wrong."""
    staged = path.with_name(f".{path.name}.staged")
    try:
        shutil.rmtree(staged, ignore_errors=True)
        staged.mkdir(parents=True)
        yield staged
        for written in staged.iterdir():
            _flush(written)
        shutil.rmtree(path, ignore_errors=True)
        staged.rename(path)
    except (OSError, SafetensorError) as error:
        raise _write_error(path, error) from error
    finally:
        shutil.rmtree(staged, ignore_errors=True)


def _flush(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def _write_error(path: Path, error: Exception) -> RunError:
    cause = os.strerror(error.errno) if isinstance(error, OSError) and error.errno else str(error)
    return RunError(f"{path}: cannot be written: {cause}. What was finished is kept: mend that, and run it again.")


@contextmanager
def holding(lock_path: Path, busy: str, wait: float = 0) -> Iterator[None]:
    """The system releases the lock when its process ends, however that happens."""
    lock = FileLock(lock_path, timeout=wait)
    try:
        lock_path.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout as error:
        raise InputError(busy) from error
    except OSError as error:
        raise InputError(f"{lock_path.parents[1]}: cannot be used as a run folder: {error.strerror}.") from error
    try:
        yield
    finally:
        lock.release()


def numbered_files(folder: Path) -> dict[int, Path]:
    """Files such as 0000012.parquet, in order."""
    return {int(path.stem): path for path in sorted(folder.glob("[0-9]" * 7 + ".*")) if path.stem.isdigit()}


def write_text(path: Path, text: str) -> None:
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def check_format_version(found: object, path: Path) -> None:
    """Call it before any other check, since a newer file may fail them all."""
    if found is None:
        raise InputError(f"{path}: has no format version, so verigrad did not write it.")
    if not re.fullmatch(r"[1-9][0-9]{0,8}", str(found)):
        raise InputError(f"{path}: has format version {found!r:.40}, which no verigrad writes.")
    if int(str(found)) > FORMAT_VERSION:
        raise InputError(
            f"{path}: has format version {found}, and this verigrad reads up to {FORMAT_VERSION}. Upgrade verigrad."
        )


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_text(path, json.dumps({"format_version": FORMAT_VERSION, **content}, indent=2, allow_nan=False) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}.") from error
    except ValueError as error:
        raise InputError(f"{path}: is not valid JSON: {error}.") from error
    check_format_version(content.pop("format_version", None) if isinstance(content, dict) else None, path)
    return dict(content)
