"""Functions that a pipeline names as `file.py:function`."""

import ast
import contextlib
import functools
import importlib.util
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar

from verigrad.util.errors import InputError, suggest
from verigrad.util.hashing import digest, hash_file
from verigrad.util.user_code.file_use import expect_data_files, watching_thread

_REFERENCE = re.compile(r"(.+\.py):(\w+)")


def names_function(name: str) -> bool:
    return bool(_REFERENCE.fullmatch(name))


def file_of(reference: str) -> Path:
    return Path(reference.rpartition(":")[0])


def pin_code(reference: str) -> str:
    """A hash of the file, and of the modules beside it that it imports. Nothing is run."""
    return digest([hash_file(path).hex() for path in code_files(file_of(reference))])


def code_files(file: Path) -> list[Path]:
    """The file, and the modules beside it that it imports."""
    files = [file]
    for path in files:
        try:
            nodes = list(ast.walk(ast.parse(path.read_bytes(), path.name)))
        except OSError as error:
            raise InputError(f"{path}: cannot be read: {error.strerror}.") from error
        except (SyntaxError, ValueError) as error:
            raise InputError(f"{path}:{getattr(error, 'lineno', 1)}: is not valid Python: {error.args[0]}.") from error
        modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module]
        modules += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
        for top in sorted({files[0].with_name(module.partition(".")[0]) for module in modules}):
            beside = [top.with_suffix(".py"), *sorted(top.rglob("*.py"))]
            files += [each for each in beside if each.is_file() and each not in files]
    return files


class _Neighbours:
    """The modules beside a user's file. Python keeps one module of a name, so one file's are in place at a time."""

    _in_place: ClassVar["_Neighbours | None"] = None

    def __init__(self, file: Path) -> None:
        self._folder = file.parent
        self._names = {path.relative_to(file.parent).parts[0].removesuffix(".py") for path in code_files(file)[1:]}
        self._modules: dict[str, ModuleType] = {}

    @contextlib.contextmanager
    def importable(self) -> Iterator[None]:
        """They stay in place afterwards, for what a function returns, such as an environment."""
        self._put_in_place()
        # A __pycache__ in data/inputs would look to DVC like a change.
        writes, sys.dont_write_bytecode = sys.dont_write_bytecode, True
        try:
            with watching_thread():
                yield
        finally:
            sys.dont_write_bytecode = writes

    def _put_in_place(self) -> None:
        if (other := _Neighbours._in_place) is self:
            return
        if other:
            other._put_away()
        # What the calling program has imported stays as it is.
        self._names -= sys.modules.keys()
        sys.modules.update(self._modules)
        sys.path.insert(0, str(self._folder))
        _Neighbours._in_place = self

    def _put_away(self) -> None:
        own = {name for name in self._names if self._is_from_here(name)}
        loaded = [name for name in list(sys.modules) if name.partition(".")[0] in own] if own else []
        self._modules = {name: sys.modules.pop(name) for name in loaded}
        with contextlib.suppress(ValueError):
            sys.path.remove(str(self._folder))

    def _is_from_here(self, name: str) -> bool:
        module = sys.modules.get(name)
        places = getattr(module, "__path__", None) or [getattr(module, "__file__", "")]
        return any(Path(place).parent == self._folder for place in places)


@functools.cache
def _neighbours_of(file: Path, pin: str) -> _Neighbours:
    """They are imported once for as long as they stay the same."""
    importlib.invalidate_caches()
    return _Neighbours(file)


def load_function(reference: str) -> Callable[..., Any]:
    """Runs the file as Python would run a script, so that it can import the modules beside it."""
    path, name = file_of(reference), reference.rpartition(":")[2]
    pin = pin_code(reference)
    spec = importlib.util.spec_from_file_location(f"verigrad_user_{pin}", path)
    assert spec
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    neighbours = _neighbours_of(path.resolve(), pin)
    try:
        with neighbours.importable():
            tree = ast.parse(path.read_bytes(), path)
            expect_data_files((node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)), path.parent)
            exec(compile(tree, path, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        raise InputError(describe_failure(reference, error)) from error
    if not callable(function := getattr(module, name, None)):
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == spec.name]
        raise InputError(f"{path}: has no function '{name}'. {suggest(name, own)}")

    @functools.wraps(function, updated=())
    def among_its_neighbours(*given: Any, **named: Any) -> Any:
        # It may import one only when it is called.
        with neighbours.importable():
            return function(*given, **named)

    return among_its_neighbours


def describe_failure(reference: str, error: BaseException) -> str:
    """With the last line of the user's file that was running."""
    path = str(file_of(reference))
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == path]
    return f"{f'{path}:{lines[-1]}' if lines else reference}: {type(error).__name__}: {error}"
