"""Find verigrad's own files and the workspace's root, and shorten a path for a message."""

import os
from pathlib import Path

from verigrad.util.errors import InputError

PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries the workspace's files. In a checkout they are at its root.
TEMPLATE = PACKAGE / "template" if (PACKAGE / "template").is_dir() else PACKAGE.parents[1]


def find_root(start: Path | None = None) -> Path:
    start = (start or Path.cwd()).resolve()
    for folder in (start, *start.parents):
        if (folder / "pipelines.yaml").exists():
            return folder
    raise InputError(f"There is no pipelines.yaml in {start} or in a folder above it. `verigrad init` writes one.")


def shown(path: Path) -> Path:
    """Relative where it can be, to keep messages short. Links inside the current folder are left as they are."""
    for absolute in (Path(os.path.abspath(path)), path.resolve()):  # noqa: PTH100 - `resolve` follows links
        if absolute.is_relative_to(Path.cwd()):
            return absolute.relative_to(Path.cwd())
    return path.resolve()
