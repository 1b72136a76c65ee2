"""Write files whole or not at all, each with its format version."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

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
            with temporary.open("rb+") as file:
                os.fsync(file.fileno())
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise RunError(f"{path}: cannot be written: {error.strerror or error}. Finished rounds are kept.") from error


def check_format_version(found: object, path: Path) -> None:
    if found is None:
        raise InputError(f"{path}: has no format version, so verigrad did not write it.")
    if str(found) != str(FORMAT_VERSION):
        raise InputError(f"{path}: has format version {found}, and this verigrad reads {FORMAT_VERSION}. Upgrade it.")


def write_json(path: Path, content: dict[str, Any]) -> None:
    with replacing(path) as temporary:
        text = json.dumps({"format_version": FORMAT_VERSION, **content}, indent=2, allow_nan=False)
        temporary.write_text(text + "\n", encoding="utf-8")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}.") from error
    except ValueError as error:
        raise InputError(f"{path}: is not valid JSON: {error}.") from error
    check_format_version(content.pop("format_version", None) if isinstance(content, dict) else None, path)
    return dict(content)
