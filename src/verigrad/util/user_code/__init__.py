"""Load the functions and classes that a pipeline names as `file.py:name`."""

import ast
import contextlib
import functools
import importlib.util
import inspect
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from verigrad.util.errors import InputError, suggest
from verigrad.util.hashing import digest, hash_file
from verigrad.util.user_code.file_use import expect_data_files, watching_thread
from verigrad.util.user_code.local_modules import LocalModules

_REFERENCE = re.compile(r"(.+\.py):(\w+)")

# The modules beside the file whose code ran last.
_swapped_in: LocalModules | None = None


def names_function(name: str) -> bool:
    return bool(_REFERENCE.fullmatch(name))


def names_class(name: str) -> bool:
    """Whether `file.py:name` is a class, found without running the file. What it does not define goes by its case."""
    if not names_function(name):
        return False
    member = name.rpartition(":")[2]
    with contextlib.suppress(OSError, SyntaxError, ValueError):
        return _definitions(file_of(name).read_bytes()).get(member, member[0].isupper())
    return member[0].isupper()


@functools.lru_cache(maxsize=16)
def _definitions(source: bytes) -> dict[str, bool]:
    """For each function and class of a file, whether it is a class."""
    nodes = (node for node in ast.parse(source).body if isinstance(node, ast.ClassDef | ast.FunctionDef))
    return {node.name: isinstance(node, ast.ClassDef) for node in nodes}


def refuse_absent_function(reference: str) -> None:
    """Raise if a file of valid Python never mentions the function. Nothing is run."""
    file, name = file_of(reference), reference.rpartition(":")[2]
    source = file.read_bytes()
    if not re.search(rf"\b{name}\b|import +\*", source.decode(errors="replace")):
        raise InputError(f"{file}: has no function '{name}'. {suggest(name, _definitions(source))}")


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


def load_function(reference: str, *, afresh: bool = True) -> Callable[..., Any]:
    """Run the file, as Python would run a script, and return the function. The files that it uses are noted.

    Unless it is run `afresh`, the function shares its module with the file's other functions and classes.
    """
    pin = pin_code(reference)
    neighbours = _neighbours_of(file_of(reference).resolve(), pin)
    module = _run_file(reference, f"verigrad_user_{pin}", neighbours) if afresh else _shared_module(reference)
    function = _member_of(module, reference, "function", callable)

    @functools.wraps(function, updated=())
    def among_its_neighbours(*given: Any, **named: Any) -> Any:
        # It may import one only when it is called.
        with _running_beside(neighbours):
            return function(*given, **named)

    return among_its_neighbours


def load_class(reference: str) -> type[Any]:
    """Return the class itself. Its file is run once, and again only when it or a module beside it has changed.

    Its methods are not wrapped, so it should import the modules beside it at the top of its file.
    """
    found: type[Any] = _member_of(_shared_module(reference), reference, "class", inspect.isclass)
    return found


def _shared_module(reference: str) -> ModuleType:
    pin = pin_code(reference)
    file = file_of(reference).resolve()
    name = f"verigrad_user_{digest([str(file), pin])}"
    return sys.modules.get(name) or _run_file(reference, name, _neighbours_of(file, pin))


def _run_file(reference: str, module_name: str, neighbours: LocalModules) -> ModuleType:
    path = file_of(reference)
    spec = importlib.util.spec_from_file_location(module_name, path)
    assert spec
    # Dataclasses and pydantic look a class's module up there.
    module = sys.modules[module_name] = importlib.util.module_from_spec(spec)
    try:
        with _running_beside(neighbours):
            tree = ast.parse(path.read_bytes(), path)
            expect_data_files((node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)), path.parent)
            exec(compile(tree, path, "exec"), vars(module))
    except BaseException as error:
        del sys.modules[module_name]
        if isinstance(error, Exception | SystemExit):
            raise InputError(describe_failure(reference, error)) from error
        raise
    return module


def _member_of(module: ModuleType, reference: str, kind: str, is_of_kind: Callable[[object], bool]) -> Any:
    name = reference.rpartition(":")[2]
    member = getattr(module, name, None)
    if not is_of_kind(member):
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        names = [key for key in own if is_of_kind(getattr(module, key))]
        raise InputError(f"{file_of(reference)}: has no {kind} '{name}'. {suggest(name, names)}")
    return member


@functools.cache
def _neighbours_of(file: Path, pin: str) -> LocalModules:
    """The modules beside a file. They are imported once for as long as `pin` stays the same."""
    importlib.invalidate_caches()
    names = {path.relative_to(file.parent).parts[0].removesuffix(".py") for path in code_files(file)[1:]}
    return LocalModules(file.parent, names)


@contextlib.contextmanager
def _running_beside(neighbours: LocalModules) -> Iterator[None]:
    """Run the user's code. Its neighbours stay importable afterwards, for what it returns, such as an environment."""
    global _swapped_in
    if _swapped_in is not neighbours:
        if _swapped_in:
            _swapped_in.swap_out()
        # What the calling program has imported stays as it is.
        neighbours.names -= sys.modules.keys()
        neighbours.swap_in()
        _swapped_in = neighbours
    before = sys.dont_write_bytecode
    # A __pycache__ in data/inputs would look to DVC like a change.
    sys.dont_write_bytecode = True
    try:
        with watching_thread():
            yield
    finally:
        sys.dont_write_bytecode = before


def describe_failure(reference: str, error: BaseException) -> str:
    """Describe an error of the user's code, with the last line of their file that was running."""
    path = str(file_of(reference))
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == path]
    place = f"{path}:{lines[-1]}" if lines else reference
    return f"{place}: {type(error).__name__}: {error}"
