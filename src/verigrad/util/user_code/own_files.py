"""Remember, for a whole workspace, the files that the user's code wrote, so that none is taken for an input.

Each has a marker that bears the time at which the code left it. The marker is empty if the code only made the file,
as it does a download, and has a byte if the code changes the file, as it does a log or a database of results.
"""

import contextlib
import os
from pathlib import Path

from verigrad.util.hashing import digest


class OwnFiles:
    def __init__(self) -> None:
        here = Path.cwd()
        found = [folder for folder in (here, *here.parents) if (folder / "pipelines.yaml").exists()]
        self.is_in_workspace = bool(found)
        self._root = found[0] if found else here

    def note(self, name: str, *, is_rewritten: bool) -> None:
        marker = self._marker(name)
        # In a workspace that cannot be written to, the file counts as an input.
        with contextlib.suppress(OSError):
            marker.parent.mkdir(parents=True, exist_ok=True)
            with marker.open("ab") as file:
                if is_rewritten:
                    file.truncate(1)
            os.utime(marker, ns=(changed_at(name),) * 2)

    def notice_edit(self, name: str) -> None:
        """A file that somebody else has changed is an input, until the code writes it again."""
        if self.is_rewritten(name) and not self._is_as_left(name):
            with contextlib.suppress(OSError):
                self._marker(name).write_bytes(b"")
                os.utime(self._marker(name), ns=(1, 1))

    def was_written(self, name: str) -> bool:
        return self._marker(name).exists()

    def is_rewritten(self, name: str) -> bool:
        return self.was_written(name) and self._marker(name).stat().st_size > 0

    def is_own(self, name: str) -> bool:
        return self.is_rewritten(name) or self._is_as_left(name)

    def _is_as_left(self, name: str) -> bool:
        return self.was_written(name) and self._marker(name).stat().st_mtime_ns == changed_at(name)

    def _marker(self, name: str) -> Path:
        return self._root / ".work" / "written-by-user-code" / digest(os.path.relpath(name, self._root))


def changed_at(path: str) -> int:
    """A file's time, or 0 if it is missing or empty. SQLite may write only to the log beside a database."""
    times = [0]
    for file in (Path(path), Path(f"{path}-wal")):
        with contextlib.suppress(OSError, ValueError):
            times.append(file.stat().st_mtime_ns if file.stat().st_size else 0)
    return max(times)
