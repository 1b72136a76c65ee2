"""What the commands that load a stored run's model share."""

import contextlib
import os
from pathlib import Path

from verigrad.util.errors import InputError
from verigrad.util.paths import find_root


def enter_workspace_of(path: Path) -> None:
    """A run's relative paths start from its workspace: the one around it, or else the current one."""
    for start in (path, Path.cwd()):
        with contextlib.suppress(InputError):
            os.chdir(find_root(start))
            return
