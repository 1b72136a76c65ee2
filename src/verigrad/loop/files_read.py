"""Gather the files that a reward, a generator or an environment reads during a run, with the hashes that they had."""

import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

from verigrad.errors import RunError
from verigrad.store.side_inputs import changed_files, note_written, pin_file, written_files
from verigrad.user_code import code_files
from verigrad.user_code.file_use import FileUse

_VERIGRAD = Path(__file__).resolve().parents[1]
_SYSTEM = (sys.prefix, sys.base_prefix, "/proc", "/sys", "/dev", "/etc", "/usr", "/bin", "/lib", "/run", "/var/run")


class FilesRead:
    def __init__(self, pinned: Iterable[str]) -> None:
        """`pinned` names the files that the plan has hashed already."""
        paths = [Path(name) for name in pinned]
        paths += [module for path in paths if path.suffix == ".py" for module in code_files(path)]
        self._pinned = {path.resolve() for path in paths}
        self._written = written_files()
        self._pins: dict[str, str] = {}

    def note(self, use: FileUse) -> None:
        for name in _own_files(use["written"]):
            if name not in self._written:
                self._written.add(name)
                note_written(name)
        for name in _own_files(use["read"]):
            is_new = name not in self._pins and name not in self._written and Path(name).resolve() not in self._pinned
            if is_new and (pin := pin_file(name)):
                self._pins[name] = pin

    def with_earlier(self, earlier: Mapping[str, str]) -> dict[str, str]:
        """These and the `earlier` ones, less any that the code writes itself."""
        return {name: pin for name, pin in sorted({**self._pins, **earlier}.items()) if name not in self._written}


def refuse_edited(files: Mapping[str, str]) -> None:
    if changed := changed_files(files):
        raise RunError(f"{changed[0]}: has changed during the run. Put it back, and run it again.")


def _own_files(paths: Iterable[str]) -> list[str]:
    """From the workspace where they lie in it. Those of libraries and the system are left out, as are hidden ones."""
    names, workspace = [], Path.cwd()
    for path in map(Path, paths):
        if "site-packages" in path.parts or path.is_relative_to(_VERIGRAD):
            continue
        name = path.relative_to(workspace) if path.is_relative_to(workspace) else path
        is_hidden = any(part.startswith(".") for part in name.parts)
        if not is_hidden and not any(map(name.is_relative_to, _SYSTEM)):
            names.append(str(name))
    return names
