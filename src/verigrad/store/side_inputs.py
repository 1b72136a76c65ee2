"""What a stored result depends on besides its plan: files that the user's code read, and stages that were edited."""

import ast
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from verigrad.store.files import TableError, read_json
from verigrad.store.parquet import note_of, read_table
from verigrad.store.run_folder import RunFolder
from verigrad.util.errors import InputError, RunError
from verigrad.util.hashing import digest, hash_file
from verigrad.util.paths import TEMPLATE
from verigrad.util.user_code import code_files
from verigrad.util.user_code.file_use import FileUse, OwnFiles

# Downloads are read first, and few. The files after these are the entries of a cache.
_MOST_OWN_FILES = 100
_PACKAGES = ("tasks", "flows")
_LOGGING = ("get_run_logger().", "logger.", "logging.", "print(")


class SideInputs(NamedTuple):
    """The hashes of files and of edited stages, by path from the workspace."""

    files: dict[str, str]
    stages: dict[str, str]


def side_inputs_of_rounds(folder: RunFolder) -> SideInputs | None:
    """The side inputs of all rounds so far, which the last one's metrics note. Release 0.1.0 noted none."""
    finished = folder.finished_rounds()
    if not finished:
        return None
    note = note_of(read_table(folder.round_table("metrics", finished), "metrics"))
    return SideInputs(**note) if note else None


def own_files_of_rounds(folder: RunFolder) -> dict[str, str]:
    """The files that the code made and then read. They are noted with the timings, as a warm cache changes which."""
    with suppress(TableError):
        return dict(note_of(read_table(folder.round_table("timings", folder.finished_rounds()), "timings")) or {})
    return {}


def files_read_for(folder: RunFolder, scores: Path) -> dict[str, str]:
    """The files that the user's code read while a hold-out table was scored."""
    path = folder.timing_of(scores)
    return dict(read_json(path).get("files_read", {})) if path.exists() else {}


def changed_files(files: Mapping[str, str]) -> list[str]:
    """The files that no longer have their hashes. A missing one is not among them, since a clone may well lack it."""
    changed = [name for name, pin in files.items() if _pin_file(name) not in (pin, None)]
    return sorted(name for name in changed if not OwnFiles().is_rewritten(name))


def missing_files(files: Mapping[str, str]) -> list[str]:
    return [name for name in files if not Path(name).is_file() and not OwnFiles().was_written(name)]


def _edited_own_files(files: Mapping[str, str]) -> list[str]:
    """The files that somebody else has changed since the code made them."""
    own = OwnFiles()
    return changed_files({name: pin for name, pin in files.items() if own.was_written(name) and not own.is_own(name)})


def changed_side_input(folder: RunFolder, stages: Mapping[str, str] | None = None) -> str | None:
    """The first side input that is no longer as the finished rounds had it. Stages count only if they are given."""
    stored = side_inputs_of_rounds(folder)
    if stored is None:
        return None
    edited = [] if stages is None else sorted(name for name, _ in stored.stages.items() ^ stages.items())
    return next(iter([*changed_files(stored.files), *_edited_own_files(own_files_of_rounds(folder)), *edited]), None)


def files_read_by_result(folder: RunFolder) -> list[dict[str, str]]:
    """The files that were read for the rounds, and for each table of scores."""
    stored = side_inputs_of_rounds(folder)
    for_scores = [files_read_for(folder, scores) for scores in (folder.baseline, folder.trained)]
    return [stored.files, *for_scores] if stored else for_scores


def changed_inputs(folder: RunFolder) -> list[str]:
    """The files that were read for the rounds or for the scores, and have changed."""
    changed = [name for files in files_read_by_result(folder) for name in changed_files(files)]
    return changed + _edited_own_files(own_files_of_rounds(folder))


def _pin_file(name: str) -> str | None:
    try:
        return hash_file(Path(name)).hex()[:16]
    except OSError:
        return None


class FilesRead:
    """Gathers the files that a reward, a generator or an environment reads during a run, with their hashes."""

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
            if pin := _pin_file(name):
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
    if changed := [*changed_files(files), *missing_files(files), *_edited_own_files(own)]:
        raise RunError(
            f"{changed[0]}: has changed during the run. Put it back, and run it again. "
            "If your code writes this file, give it a name that starts with a dot."
        )


def pin_stages(functions: Iterable[object]) -> dict[str, str]:
    """Hash the edited files that define these functions or Prefect tasks."""
    modules = {getattr(getattr(function, "fn", function), "__module__", "") for function in functions}
    own = sorted(name for name in modules if name.partition(".")[0] in _PACKAGES)
    if not own:
        return {}
    return pin_modules(Path(sys.modules[own[0].partition(".")[0]].__path__[0]).parent, own)


def pin_modules(root: Path, modules: Iterable[str]) -> dict[str, str]:
    """Hash the edited files among `modules`, and among the modules of tasks/ and flows/ that they import."""
    pins, pending = {}, list(modules)
    for module in pending:
        stem = module.replace(".", "/")
        for name in (f"{stem}.py", f"{stem}/__init__.py"):
            if not (root / name).is_file():
                continue
            tree = _behaviour(root / name)
            if not (TEMPLATE / name).is_file() or ast.dump(tree) != ast.dump(_behaviour(TEMPLATE / name)):
                pins[name] = digest(ast.unparse(tree))
            pending += [
                each
                for each in _imports(tree, module.partition(".")[0])
                if each.partition(".")[0] in _PACKAGES and each not in pending
            ]
    return dict(sorted(pins.items()))


def _imports(tree: ast.AST, package: str) -> set[str]:
    found = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            module = ".".join(filter(None, [package if node.level else "", node.module]))
            found |= {module, *(f"{module}.{alias.name}" for alias in node.names)}
    return found


def _behaviour(path: Path) -> ast.AST:
    try:
        tree: ast.AST = _WithoutRemarks().visit(ast.parse(path.read_bytes()))
    except SyntaxError as error:
        raise InputError(f"{path}:{error.lineno}: is not valid Python: {error.msg}.") from error
    return tree


class _WithoutRemarks(ast.NodeTransformer):
    """Drops what cannot change a result: docstrings, lines that log, and a task's options, such as its retries."""

    def visit_Expr(self, node: ast.Expr) -> ast.Expr | None:
        return None if isinstance(node.value, ast.Constant) or ast.unparse(node).startswith(_LOGGING) else node

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.decorator_list = [each for each in node.decorator_list if not ast.unparse(each).startswith("task(")]
        return self.generic_visit(node)
