"""Find the class that `algorithm.name` names, and which of its settings it reads."""

import ast
import functools
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from types import CodeType
from typing import Annotated, Any, ClassVar

from pydantic import ConfigDict

from verigrad.algorithms.algorithm import Algorithm
from verigrad.algorithms.robustness import Robustness
from verigrad.config.values import IS_STORED, ByName
from verigrad.types import Metric
from verigrad.util.errors import InputError, RunError, nearest
from verigrad.util.user_code import code_files, describe_failure, file_of, load_class, names_function

# Each is the class of that name, in the file of that name in this folder.
BUILT_IN = ("grpo", "dapo", "ppo", "dpo", "sdpo", "sft", "gspo", "cispo", "rloo", "dr-grpo", "maxrl")


class StoredAlgorithm(Algorithm):
    """The settings of a user's algorithm as a run stored them. Reading a run runs none of its code."""

    model_config = ConfigDict(extra="allow")

    group_size: int = 1

    @property
    def attack(self) -> Robustness | None:
        settings = getattr(self, "robustness", None)
        return None if settings is None else Robustness.model_validate(settings)

    def loss(self, batch: Any) -> Any:
        raise NotImplementedError(f"{self.name} was not loaded")


def find_algorithm(name: str) -> type[Algorithm] | None:
    if name in BUILT_IN:
        module = import_module(f"verigrad.algorithms.{name.replace('-', '_')}")
        return _without_unread_settings(getattr(module, name.title().replace("-", "")))
    if names_function(name):
        return StoredAlgorithm if IS_STORED.get() else _users_class(name)
    if ":" in name or name.endswith(".py"):
        raise InputError(f"'{name}' should have the form FILE.py:Class, such as my_algorithm.py:Reinforce.")
    if name.replace("_", "-") == "sa-ppo":
        raise InputError("sa-ppo needs an environment. For a language model, set algorithm.robustness.")
    return None


def _users_class(reference: str) -> type[Algorithm]:
    from verigrad.store.tables import RESERVED_METRICS

    found = load_class(reference)
    if not issubclass(found, Algorithm):
        raise InputError(f"{reference}: should extend verigrad.algorithms.Algorithm.")
    if inspect.isabstract(found):
        raise InputError(f"{reference}: has no method `loss`.")
    for base in found.__mro__:
        metrics = vars(base).get("metrics", {})
        if not (isinstance(metrics, dict) and all(isinstance(each, Metric) for each in metrics.values())):
            raise InputError(f'{reference}: `metrics` should be a dictionary, such as {{"size": Metric("Size")}}.')
        if taken := sorted(metrics.keys() & RESERVED_METRICS):
            raise InputError(f"{reference}: every run has a metric '{taken[0]}'. Give yours another name.")
    files = code_files(file_of(reference).resolve())
    used = frozenset(word for path in files for word in _mentions(ast.parse(path.read_bytes())))
    _refuse_unused_members(reference, found, files, used)
    trimmed = _without_unread_settings(found, used)
    if unread := sorted(inspect.get_annotations(found).keys() & (found.model_fields.keys() - trimmed.model_fields)):
        raise InputError(f"{reference}: declares the setting '{unread[0]}', and never reads it.")
    return trimmed


def _refuse_unused_members(reference: str, algorithm: type[Algorithm], files: list[Path], used: frozenset[str]) -> None:
    """Raise for a public method or a metric of the user's that overrides nothing, and that their files never use."""
    bases = algorithm.__mro__
    own = [base for base in bases if Path(getattr(inspect.getmodule(base), "__file__", "")).resolve() in files]
    inherited = {name for base in bases if base not in own for name in _public_methods(base)}
    # pydantic calls its validators and serialisers itself.
    decorated = algorithm.__pydantic_decorators__
    called = used.union(inherited, *(getattr(decorated, kind) for kind in decorated.__dataclass_fields__))
    logged = used.union(*(vars(base).get("metrics", ()) for base in bases if base not in own))
    for base in own:
        if uncalled := sorted(_public_methods(base) - called):
            meant = nearest(uncalled[0], inherited)
            raise InputError(f"{reference}: nothing calls its method '{uncalled[0]}'. Did you mean '{meant}'?")
        if "<computed>" not in used and (unlogged := sorted(vars(base).get("metrics", {}).keys() - logged)):
            raise InputError(f"{reference}: declares the metric '{unlogged[0]}', and never logs it.")


def _public_methods(base: type) -> set[str]:
    members = ((name, member) for name, member in vars(base).items() if not name.startswith("_"))
    return {name for name, member in members if inspect.isroutine(member) or isinstance(member, property)}


def _mentions(node: ast.AST, in_function: bool = False) -> Iterator[str]:
    """The words by which code may reach a setting, a method or a metric. A declaration is none, nor is a variable."""
    match node:
        case ast.Dict(values=[ast.Call(ast.Name("Metric")), *_]):
            return
        case ast.Attribute(attr=word) | ast.keyword(arg=str(word)) | ast.Constant(str(word)):
            yield word
        case ast.Name(word, ast.Load()) if not in_function:
            yield word
        case ast.Call(ast.Attribute(attr="log"), [key, _]) | ast.DictComp(key) if not isinstance(key, ast.Constant):
            # A name that is only known as the code runs may be any metric's.
            yield "<computed>"
    for child in ast.iter_child_nodes(node):
        yield from _mentions(child, in_function or isinstance(node, ast.FunctionDef))


@functools.cache
def _without_unread_settings(algorithm: type[Algorithm], used: frozenset[str] = frozenset()) -> type[Algorithm]:
    """The class without the inherited settings that it ignores, so that a pipeline which gives one is refused."""
    # The learner and the stages call what the base class has. A user's class may reach all that is `used` in its files.
    reached = [*{*vars(Algorithm), *Algorithm.model_fields, *used}]
    for name in reached:
        reached += set(_names_in_member(algorithm, name)).difference(reached)
    unread = algorithm.model_fields.keys() - reached
    if not unread:
        return algorithm
    defaults = {name: algorithm.model_fields[name].default for name in unread}
    body = {"__module__": algorithm.__module__, "__annotations__": dict.fromkeys(unread, ClassVar), **defaults}
    return type(algorithm.__name__, (algorithm,), body)


def _names_in_member(algorithm: type[Algorithm], name: str) -> Iterator[str]:
    """Those that a method or property mentions, and any version of it that this reaches through `super`."""
    for base in algorithm.__mro__:
        if issubclass(base, Algorithm) and name in vars(base):
            member = vars(base)[name]
            code = getattr(inspect.unwrap(getattr(member, "fget", member)), "__code__", None)
            names = list(_names_in(code)) if code else []
            yield from names
            if name not in names:
                return


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
        elif isinstance(constant, str):
            yield constant


@contextmanager
def blaming(algorithm: Algorithm) -> Iterator[None]:
    """Turn a fault of a user's algorithm into a message that names its file and line."""
    try:
        yield
    except Exception as error:
        if isinstance(error, InputError | RunError) or not names_function(algorithm.name):
            raise
        raise InputError(describe_failure(algorithm.name, error)) from error


AnyAlgorithm = Annotated[Algorithm, ByName("grpo", BUILT_IN, find_algorithm, "Or give FILE.py:Class.")]
