"""Functions that a pipeline names as `file.py:function`."""

import ast
import importlib.util
import re
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from verigrad.errors import InputError, suggest
from verigrad.hashing import digest, hash_file

_REFERENCE = re.compile(r"(.+\.py):(\w+)")


def names_function(name: str) -> bool:
    return bool(_REFERENCE.fullmatch(name))


def file_of(reference: str) -> Path:
    return Path(reference.rpartition(":")[0])


def pin_code(reference: str) -> str:
    """A hash of the file, and of the modules beside it that it imports. Nothing is run."""
    files = [file_of(reference)]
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
    return digest([hash_file(path).hex() for path in files])


def load_function(reference: str) -> Callable[..., Any]:
    """Runs the file as Python would run a script, so that it can import the modules beside it."""
    path, name = file_of(reference), reference.rpartition(":")[2]
    spec = importlib.util.spec_from_file_location(f"verigrad_user_{pin_code(reference)}", path)
    assert spec
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    if (folder := str(path.resolve().parent)) not in sys.path:
        sys.path.insert(0, folder)
    # A __pycache__ in data/inputs would look to DVC like a change.
    writes, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        raise InputError(describe_failure(reference, error)) from error
    finally:
        sys.dont_write_bytecode = writes
    if not callable(function := getattr(module, name, None)):
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == spec.name]
        raise InputError(f"{path}: has no function '{name}'. {suggest(name, own)}")
    return function


def describe_failure(reference: str, error: BaseException) -> str:
    """With the last line of the user's file that was running."""
    path = str(file_of(reference))
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == path]
    return f"{f'{path}:{lines[-1]}' if lines else reference}: {type(error).__name__}: {error}"
