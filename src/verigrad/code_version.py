"""Which code made a result."""

import functools
from importlib.metadata import version
from pathlib import Path
from typing import Any

from verigrad.hashing import digest

_LIBRARY = Path(__file__).resolve().parent
_PACKAGES = ("verigrad", "torch", "transformers", "peft", "pyarrow")


def task_code_version() -> str:
    """Changes with any edit to a task family or a verifier, which users make without a new release."""
    return _hash_of("problems", "verifiers", "rewards", "sources", "formats")


def describe_code() -> dict[str, Any]:
    return {
        "packages": {package: version(package) for package in _PACKAGES},
        "task_code": task_code_version(),
        "training_code": _hash_of("algorithms", "control", "loop", "policy", "sampling", "stages"),
    }


@functools.cache
def _hash_of(*folders: str) -> str:
    files = (path for folder in folders for path in sorted((_LIBRARY / folder).glob("*.py")))
    return digest(*(path.read_text(encoding="utf-8") for path in files))
