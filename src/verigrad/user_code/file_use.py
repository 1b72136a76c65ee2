"""Notice which files a user's function reads and writes, through Python's audit events."""

import contextlib
import functools
import importlib.util
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

# Absolute paths, under "read" and "written".
FileUse = dict[str, list[str]]

# Libraries open these in compiled code, which raises no audit event.
_OPENED_UNSEEN = (".parquet", ".arrow", ".feather", ".csv", ".duckdb", ".db", ".h5", ".safetensors", ".onnx")
# A file's times come from a clock that lags by up to a tick.
_TICK_NANOSECONDS = 20_000_000

_listeners: list[Callable[[FileUse], None]] = []


class _Watch:
    """One for the process, since an audit hook cannot be taken away."""

    def __init__(self) -> None:
        self._is_watched: Callable[[], bool] = lambda: False
        self._read: set[str] = set()
        self._written: set[str] = set()
        self._known: set[str] = set()
        # Files such as databases, where only a change during a call shows that the function writes to them.
        self.unseen: set[str] = set()
        sys.addaudithook(self._note)

    def _note(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event not in ("open", "os.rename", "sqlite3.connect", "subprocess.Popen") or not self._is_watched():
            return
        if event == "open":
            is_writing = arguments[2] & (os.O_WRONLY | os.O_RDWR)
            (self._written if is_writing else self._read).update(_files(arguments[:1], existing=False))
        elif event == "os.rename":
            self._written.update(_files(arguments[1:2], existing=False))
        elif event == "sqlite3.connect":
            name = arguments[0]
            name = name.removeprefix("file:").partition("?")[0] if isinstance(name, str) else name
            self.unseen.update(_files([name], existing=False))
        else:
            self.unseen.update(_files(arguments[1]))

    @contextlib.contextmanager
    def during(self, is_watched: Callable[[], bool]) -> Iterator[FileUse]:
        use: FileUse = {}
        started, before = time.time_ns() - _TICK_NANOSECONDS, {path: _changed_at(path) for path in self.unseen}
        outer, self._is_watched = self._is_watched, is_watched
        try:
            yield use
        finally:
            self._is_watched = outer
            # A file that has only just changed when it is first read comes from a program that the function ran.
            fresh = {path for path in (self._read | self.unseen) - self._known if _changed_at(path) >= started}
            changed = {path for path, then in before.items() if _changed_at(path) != then}
            self.unseen = set(_files(self.unseen))
            use["read"] = _files(self._read | self.unseen)
            use["written"] = _files(self._written | fresh | changed)
            self._known.update(use["read"])
            self._read, self._written = set(), set()


_watch = functools.cache(_Watch)


def _files(names: Iterable[object], *, existing: bool = True) -> list[str]:
    texts = (os.fsdecode(name) for name in names if isinstance(name, str | bytes | os.PathLike))
    paths = (os.path.abspath(_source_of(text)) for text in texts)  # noqa: PTH100 - `resolve` follows links
    return sorted(path for path in paths if not existing or os.path.isfile(path))  # noqa: PTH113 - any text may come


def _source_of(path: str) -> str:
    """An import opens a module's compiled copy, if there is one."""
    with contextlib.suppress(ValueError):
        return importlib.util.source_from_cache(path)
    return path


def _changed_at(path: str) -> int:
    """SQLite may write only to the log beside a database."""
    times = [0]
    for file in (Path(path), Path(f"{path}-wal")):
        with contextlib.suppress(OSError, ValueError):
            times.append(file.stat().st_mtime_ns if file.stat().st_size else 0)
    return max(times)


def watching_process() -> contextlib.AbstractContextManager[FileUse]:
    """For a process that runs nothing but the user's code. What it gives is filled in at the end."""
    return _watch().during(lambda: True)


@contextlib.contextmanager
def watching_thread() -> Iterator[None]:
    """For the user's code in the run's own process. It costs nothing unless somebody listens."""
    if not _listeners:
        yield
        return
    thread = threading.current_thread()
    with _watch().during(lambda: threading.current_thread() is thread) as use:
        yield
    report(use)


def expect_data_files(names: Iterable[object], folder: Path = Path()) -> None:
    """Count as read those of `names` that are tables or weights, in the current folder or in `folder`."""
    tables = [name for name in names if isinstance(name, str) and name.endswith(_OPENED_UNSEEN)]
    if tables:
        _watch().unseen.update(_files([*tables, *(folder / name for name in tables)]))


def report(use: FileUse) -> None:
    for listener in _listeners:
        listener(use)


@contextlib.contextmanager
def listening(listener: Callable[[FileUse], None]) -> Iterator[None]:
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)
        if _watch.cache_info().currsize:
            _watch().unseen.clear()
