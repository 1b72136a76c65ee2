"""Notice which files a user's code reads and writes, and remember those that it wrote, which are no inputs."""

import contextlib
import functools
import importlib.util
import os
import sqlite3
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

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


# Absolute paths: "read", "made" where there was none, "rewritten", and "changed" by the code or by somebody else.
FileUse = dict[str, list[str]]

# Libraries open these in compiled code, which raises no audit event.
_OPENED_UNSEEN = (".parquet", ".arrow", ".feather", ".csv", ".duckdb", ".db", ".h5", ".safetensors", ".onnx")
# A file's times come from a clock that lags by up to a tick.
_TICK_NANOSECONDS = 20_000_000

_EVENTS = {"open", "os.rename", "sqlite3.connect", "subprocess.Popen", "os.system"}
_SQL_WRITES = (sqlite3.SQLITE_INSERT, sqlite3.SQLITE_UPDATE, sqlite3.SQLITE_DELETE)
_VERIGRAD = Path(__file__).resolve().parents[2]
_SYSTEM = (sys.prefix, sys.base_prefix, "/proc", "/sys", "/dev", "/etc", "/usr", "/bin", "/lib", "/run", "/var/run")

_listeners: list[Callable[[FileUse], None]] = []


class _Watch:
    """Notes the files that are used. There is one for the process, since an audit hook cannot be taken away."""

    def __init__(self) -> None:
        self.is_watched: Callable[[], bool] = lambda: False
        # Of the call that is under way. `_before` has the times of the files that it may write.
        self._read: set[str] = set()
        self._written: set[str] = set()
        self._before: dict[str, int] = {}
        self._ran_program = False
        # Of all calls: the files that were read, those that Python opened, and those that it may hold open to write to.
        self._known: set[str] = set()
        self._opened: set[str] = set()
        self._writable: set[str] = set()
        # Files such as databases, which any call may use without an event.
        self.unseen: set[str] = set()
        sys.addaudithook(self._note)
        self._watch_sql()

    def _note(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event not in _EVENTS or not self.is_watched():
            return
        if event == "open":
            paths = _files(arguments[:1], existing=False)
            self._opened.update(paths)
            if not arguments[2] & os.O_WRONLY:
                self._read.update(paths)
            if arguments[2] & (os.O_WRONLY | os.O_RDWR):
                self._expect_write(paths)
            if arguments[2] & (os.O_APPEND | os.O_RDWR):
                self._writable.update(paths)
        elif event == "os.rename":
            self._expect_write(_files(arguments[1:2], existing=False))
        elif event == "sqlite3.connect":
            self._opened.update(_database(arguments[0]))
            self.expect(_database(arguments[0]))
        else:
            self._ran_program = True
            self._read.update(_files(arguments[1]) if event == "subprocess.Popen" else [])

    def _watch_sql(self) -> None:
        """SQLite opens a database for writing even to read it, so only the statements tell a cache from a table."""
        connect = sqlite3.connect

        @functools.wraps(connect)
        def watched(*given: Any, **named: Any) -> Any:
            connection = connect(*given, **named)
            if self.is_watched():
                paths = _database(given[0] if given else named["database"])
                connection.set_authorizer(functools.partial(self._note_statement, paths))
            return connection

        vars(sqlite3)["connect"] = vars(sqlite3.dbapi2)["connect"] = watched

    def _note_statement(self, paths: list[str], action: int, table: str, _: str, schema: str, __: str) -> int:
        if action in _SQL_WRITES and schema == "main" and not table.startswith("sqlite_"):
            self._writable.update(paths)
        return sqlite3.SQLITE_OK

    def _expect_write(self, paths: list[str]) -> None:
        self._written.update(paths)
        self._note_times(paths)

    def expect(self, paths: list[str]) -> None:
        self.unseen.update(paths)
        self._note_times(paths)

    def _note_times(self, paths: list[str]) -> None:
        for path in paths:
            self._before.setdefault(path, changed_at(path))

    @contextlib.contextmanager
    def during(self, is_watched: Callable[[], bool]) -> Iterator[FileUse]:
        use: FileUse = {}
        started = time.time_ns() - _TICK_NANOSECONDS
        self.expect(list(self.unseen))
        outer, self.is_watched = self.is_watched, is_watched
        try:
            yield use
        finally:
            self.is_watched = outer
            use |= {"read": _files(self._read | self.unseen), "made": [], "rewritten": [], "changed": []}
            for path in _files({*use["read"], *self._before}):
                if kind := self._change_to(path, started):
                    use[kind].append(path)
            self._known.update(use["read"])
            self.unseen -= (self.unseen & self._opened).difference(use["read"])
            self._read, self._written = set(), set()
            self._before, self._ran_program = {}, False

    def _change_to(self, path: str, started: int) -> str | None:
        """What the call did to a file. That it changed meanwhile proves nothing, since the user may have edited it."""
        before, now = self._before.get(path), changed_at(path)
        is_written = path in self._written or path in self._writable
        if now == before or (before is None and now < started):
            return "made" if path in self._written and not now else None
        if is_written and before is not None:
            return "rewritten" if before or path in self._known else "made"
        # Only a program, or compiled code, writes without being seen.
        if is_written or self._ran_program or path not in self._opened:
            return "changed" if path in self._known else "made"
        return None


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


def _database(name: object) -> list[str]:
    return _files([name.removeprefix("file:").partition("?")[0] if isinstance(name, str) else name], existing=False)


def _users_files(paths: Iterable[str]) -> list[str]:
    """From the current folder where they lie in it. Those of libraries and the system are left out, and hidden ones."""
    names, here = [], Path.cwd()
    for path in map(Path, paths):
        if "site-packages" in path.parts or path.is_relative_to(_VERIGRAD):
            continue
        name = path.relative_to(here) if path.is_relative_to(here) else path
        is_hidden = any(part.startswith(".") for part in name.parts)
        if not is_hidden and not any(map(name.is_relative_to, _SYSTEM)):
            names.append(str(name))
    return names


def watching_process() -> contextlib.AbstractContextManager[FileUse]:
    """Note the files that a process of the user's code uses. What this gives is filled in at the end."""
    return _watch().during(lambda: True)


@contextlib.contextmanager
def watching_thread() -> Iterator[None]:
    """Note and report the files that the user's code uses in this thread of verigrad's own process."""
    if _watch().is_watched():
        # As in a reward's process, which reports for itself.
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
        _watch().expect(_files([*tables, *(folder / name for name in tables)], existing=False))


def report(use: FileUse) -> None:
    """Remember the files that the user's code wrote, whichever command ran it, and tell the listeners."""
    if not any(use.values()):
        return
    own, use = OwnFiles(), {kind: _users_files(paths) for kind, paths in use.items()}
    if own.is_in_workspace or _listeners:
        for name in use["made"]:
            own.note(name, is_rewritten=False)
        for name in [*use["rewritten"], *filter(own.was_written, use["changed"])]:
            own.note(name, is_rewritten=True)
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
