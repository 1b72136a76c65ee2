"""Which code made a result."""

import functools
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from verigrad.types import KindName
from verigrad.util.hashing import digest

_LIBRARY = Path(__file__).resolve().parents[1]
_PACKAGES = ("verigrad", "torch", "transformers", "peft", "pyarrow")
_FOR_CONTROL = ("verigrad", "torch", "numpy", "pyarrow", "gymnasium", "mujoco")
_FOR_TRAINING = ("algorithms", "control", "loop", "model", "text", "util/memory.py", "util/ranks.py")


def task_code_version() -> str:
    """Changes with any edit to a task family or a verifier, which users make without a new release."""
    return _hash_of("problems", "envs", "util/hashing.py")


def describe_code(kind: KindName = "text") -> dict[str, Any]:
    packages = [name for name in _FOR_CONTROL if find_spec(name)] if kind == "control" else _PACKAGES
    return {
        "packages": {package: _version_of(package) for package in packages},
        "task_code": task_code_version(),
        "training_code": _hash_of(*_FOR_TRAINING),
    }


@functools.cache
def _version_of(package: str) -> str:
    return version(package)


@functools.cache
def _hash_of(*parts: str) -> str:
    """Each is a folder or a file of the library."""
    found = (path for part in parts for path in sorted(_LIBRARY.glob(part if "." in part else f"{part}/**/*")))
    files = (path for path in found if path.suffix in (".py", ".c"))
    return digest(*(path.read_text(encoding="utf-8") for path in files))
