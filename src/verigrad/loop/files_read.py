"""Gather the files that a reward, a generator or an environment reads during a run, with the hashes that they had."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from verigrad.store.side_inputs import changed_files, edited_own_files, missing_files, pin_file
from verigrad.util.errors import RunError
from verigrad.util.user_code import code_files
from verigrad.util.user_code.file_use import FileUse
from verigrad.util.user_code.own_files import OwnFiles

# Downloads are read first, and few. The files after these are the entries of a cache.
_MOST_OWN_FILES = 100


class FilesRead:
    def __init__(self, pinned: Iterable[str]) -> None:
        """`pinned` names the files that the plan has hashed already."""
        paths = [Path(name) for name in pinned]
        paths += [module for path in paths if path.suffix == ".py" for module in code_files(path)]
        self._pinned = {path.resolve() for path in paths}
        self._own = OwnFiles()
        self._seen: set[str] = set()
        self._pins: dict[str, str] = {}
        self._own_pins: dict[str, str] = {}

    def note(self, use: FileUse) -> None:
        for name in use["read"]:
            if name in self._seen or Path(name).resolve() in self._pinned:
                continue
            self._seen.add(name)
            self._own.notice_edit(name)
            is_own = self._own.is_own(name)
            if self._own.is_rewritten(name) or (is_own and len(self._own_pins) >= _MOST_OWN_FILES):
                continue
            if pin := pin_file(name):
                (self._own_pins if is_own else self._pins)[name] = pin

    def with_earlier(self, earlier: Mapping[str, str]) -> dict[str, str]:
        """The hashes of the files read now or `earlier`, less any that the code turns out to write itself."""
        pins = {name: pin for name, pin in self._pins.items() if not self._own.is_own(name)} | dict(earlier)
        return {name: pin for name, pin in sorted(pins.items()) if not self._own.is_rewritten(name)}

    def own_with_earlier(self, earlier: Mapping[str, str]) -> dict[str, str]:
        """The first files that the code made and then read, such as a download."""
        later = [(name, pin) for name, pin in self._own_pins.items() if name not in earlier]
        first = [*earlier.items(), *later][:_MOST_OWN_FILES]
        return {name: pin for name, pin in first if not self._own.is_rewritten(name)}


def refuse_edited(files: Mapping[str, str], own: Mapping[str, str]) -> None:
    if changed := [*changed_files(files), *missing_files(files), *edited_own_files(own)]:
        raise RunError(
            f"{changed[0]}: has changed during the run. Put it back, and run it again. "
            "If your code writes this file, give it a name that starts with a dot."
        )
