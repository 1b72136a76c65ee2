"""The files that sandboxed code sees: the interpreter, its standard library, shared libraries and a scratch folder."""

import functools
import os
import sys
import sysconfig
from pathlib import Path
from typing import NamedTuple

SCRATCH = "/tmp"
_SYSTEM_LIBRARIES = ("/usr/lib", "/usr/lib64", "/lib", "/lib64", "/etc/ld.so.cache")


class Installation(NamedTuple):
    """A Python, by its real paths. A virtual environment has no part in it."""

    executable: Path
    prefix: Path
    standard_library: Path


@functools.cache
def this_python() -> Installation:
    executable = Path(getattr(sys, "_base_executable", sys.executable)).resolve()
    return Installation(executable, Path(sys.base_prefix).resolve(), Path(sysconfig.get_path("stdlib")).resolve())


@functools.lru_cache(maxsize=8)
def mount_arguments(python: Installation, private: tuple[Path, ...], scratch_bytes: int) -> list[str]:
    """bubblewrap's arguments for the whole file system. The `private` folders are hidden wherever they lie."""
    libraries = python.prefix / "lib"
    # In a Python that was installed straight into a private folder, `lib` may hold the user's own files too.
    own = sorted(libraries.glob("lib*.so*")) if python.prefix in private else [libraries]
    wanted = [*map(Path, _SYSTEM_LIBRARIES), *own, python.standard_library, python.executable]

    # The scratch folder comes first, since Python may lie under its path.
    arguments = ["--size", str(scratch_bytes), "--tmpfs", SCRATCH, "--chdir", SCRATCH]
    shown: list[Path] = []
    for path in wanted:
        if not path.exists() or any(map(path.is_relative_to, shown)):
            continue
        if path.is_symlink() and any(map(path.resolve().is_relative_to, shown)):
            arguments += ["--symlink", str(path.resolve()), str(path)]
        else:
            arguments += ["--ro-bind", str(path), str(path)]
            shown.append(path)

    # Installed packages may hold a benchmark's answers.
    hidden = [path for path in (python.standard_library / "site-packages", *private) if path.is_dir()]
    for path in hidden:
        is_inside_another = any(other in path.parents and _lies_in(other, shown) for other in hidden)
        if not _lies_in(path, shown) or is_inside_another:
            continue
        arguments += ["--tmpfs", str(path)]
        needed = [part for part in (*own, python.standard_library, python.executable) if part.is_relative_to(path)]
        for part in needed:
            arguments += ["--ro-bind", str(part), str(part)]
        for inner in hidden:
            if _lies_in(inner, needed):
                arguments += ["--tmpfs", str(inner), "--remount-ro", str(inner)]
        arguments += ["--remount-ro", str(path)]

    # There is no /proc and no real device, since root could change the machine's through them.
    arguments += ["--symlink", f"{SCRATCH}/.null", os.devnull, "--symlink", f"{SCRATCH}/.input", "/dev/stdin"]
    return [*arguments, "--remount-ro", "/"]


def _lies_in(path: Path, folders: list[Path]) -> bool:
    return any(folder in path.parents for folder in folders)
