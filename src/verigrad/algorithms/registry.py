"""Find the class that `algorithm.name` names, and which of its settings it reads."""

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
from verigrad.util.errors import InputError, RunError
from verigrad.util.user_code import code_files, describe_failure, load_class, names_function

# Each is the class of that name, in the file of that name in this folder.
BUILT_IN = ("grpo", "dapo", "ppo", "dpo", "sdpo", "sft", "gspo", "cispo", "rloo", "dr-grpo")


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
    if unread := sorted(inspect.get_annotations(found).keys() & (found.model_fields.keys() - _settings_read_by(found))):
        raise InputError(f"{reference}: declares the setting '{unread[0]}', and never reads it.")
    return _without_unread_settings(found)


@functools.cache
def _without_unread_settings(algorithm: type[Algorithm]) -> type[Algorithm]:
    """The class without the inherited settings that it ignores, so that a pipeline which gives one is refused."""
    unread = algorithm.model_fields.keys() - _settings_read_by(algorithm)
    if not unread:
        return algorithm
    defaults = {name: algorithm.model_fields[name].default for name in unread}
    body = {"__module__": algorithm.__module__, "__annotations__": dict.fromkeys(unread, ClassVar), **defaults}
    return type(algorithm.__name__, (algorithm,), body)


def _settings_read_by(algorithm: type[Algorithm]) -> frozenset[str]:
    """The settings that its code mentions, leaving out the methods that it has replaced or never calls."""
    # The learner and the stages call what the base class has.
    pending = [*vars(Algorithm), *Algorithm.model_fields]
    for base in algorithm.__mro__:
        # A user's class may hand itself to any function of its files.
        module = inspect.getmodule(base)
        if module and module.__name__.startswith("verigrad_user_"):
            for path in code_files(Path(module.__file__ or "")):
                pending += _names_in_functions(compile(path.read_bytes(), path, "exec"))
    mentioned: set[str] = set()
    for name in pending:
        if name not in mentioned:
            mentioned.add(name)
            pending += _names_in_member(algorithm, name)
    return frozenset(mentioned & algorithm.model_fields.keys())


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


def _names_in_functions(code: CodeType) -> Iterator[str]:
    if code.co_flags & inspect.CO_NEWLOCALS:
        yield from _names_in(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in_functions(inner)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
        elif isinstance(constant, str):
            yield constant


def inherited_by(name: object, settings: dict[str, Any]) -> dict[str, Any]:
    """Those of another algorithm's settings that mean the same in this one. A misspelt key stays, to be refused."""
    if name in (None, settings.get("name", "grpo")):
        return settings
    try:
        old, new = find_algorithm(str(settings.get("name", "grpo"))), find_algorithm(str(name))
    except InputError:
        # Validation says what is wrong, and where.
        return settings
    if old is None or new is None:
        return settings
    dropped = old.model_fields.keys() - new.model_fields.keys() | old.not_inherited | new.not_inherited
    return {key: value for key, value in settings.items() if key not in dropped}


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
