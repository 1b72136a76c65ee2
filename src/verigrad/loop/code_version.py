"""The versions of the code that a result was made with."""

import functools
from collections.abc import Iterable
from importlib.metadata import version
from typing import Any

from verigrad.util.hashing import digest
from verigrad.util.paths import PACKAGE

_FOR_TASKS = ("problems", "envs", "util/hashing.py")
# Any other code counts as the training's, so that a new or renamed folder is never missed.
_NOT_FOR_TRAINING = (*_FOR_TASKS, "cli", "orchestration", "report", "template", "util/terminal.py")
_version_of = functools.cache(version)


def task_code_version() -> str:
    """A hash of the task families and verifiers, which users edit without a new release."""
    return _hash_of(_FOR_TASKS)


def describe_code(packages: Iterable[str]) -> dict[str, Any]:
    return {
        "packages": {package: _version_of(package) for package in packages},
        "task_code": task_code_version(),
        "training_code": _hash_of((".",), _NOT_FOR_TRAINING),
    }


@functools.cache
def _hash_of(parts: tuple[str, ...], without: tuple[str, ...] = ()) -> str:
    """Hash the source in these files and folders of the package. Each must hold some."""
    sources = sorted(path.relative_to(PACKAGE) for path in PACKAGE.rglob("*") if path.suffix in (".py", ".c", ".h"))
    files = []
    for part in parts:
        found = [path for path in sources if path.is_relative_to(part)]
        if not found:
            raise FileNotFoundError(f"{PACKAGE / part}: holds no source to hash.")
        files += [path for path in found if not any(map(path.is_relative_to, without))]
    return digest(*((PACKAGE / path).read_text(encoding="utf-8") for path in files))
