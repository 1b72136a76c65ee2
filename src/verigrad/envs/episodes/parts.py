"""Load the tools and the environments that a pipeline names, and say what they take. This runs in the host."""

import inspect
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

from verigrad.util.errors import InputError
from verigrad.util.user_code import load_class, load_function, names_function


class Parts:
    """`tools` and `environment` are those of `episodes`, and `sources` are the text environments."""

    def __init__(self, tools: Sequence[str], environment: str | None, sources: Sequence[str]) -> None:
        self.environment = environment
        self.classes = {name: load_class(name) for name in filter(None, [*sources, environment])}
        # By a tool's name: the `FILE.py:name` that it comes from, and its function. A method is not yet bound.
        self.origins: dict[str, str] = {}
        self.functions: dict[str, Callable[..., Any]] = {}
        self.methods: dict[str, Callable[..., Any]] = {}
        for reference in tools:
            function = _load_tool(reference)
            self._add(self.functions, function.__name__, function, reference)
        for name, kind in self.classes.items():
            _refuse_unfit_class(name, kind, takes_steps=name in sources)
        if environment:
            for name, method in inspect.getmembers(self.classes[environment], inspect.isfunction):
                if _is_tool(name, method):
                    self._add(self.methods, name, method, environment)

    def _add(self, tools: dict[str, Any], name: str, function: Callable[..., Any], reference: str) -> None:
        if name in self.origins:
            raise InputError(f"{reference}: there is already a tool named '{name}', from {self.origins[name]}.")
        self.origins[name] = reference
        tools[name] = function

    @property
    def namespaces(self) -> list[object]:
        """The users' classes, and the modules of those and of the tools."""
        classes = [base for kind in self.classes.values() for base in kind.__mro__[:-1]]
        modules = (sys.modules.get(each.__module__) for each in [*classes, *self.functions.values()])
        return [*classes, *filter(None, dict.fromkeys(modules))]

    def about(self) -> dict[str, Any]:
        """What the trainer needs to know, as JSON."""
        kind = self.classes.get(self.environment or "")
        return {
            "tools": list(self.origins),
            "gives_reward": callable(getattr(kind, "get_reward", None)),
            "reset_reads": _names_read_by(kind) if kind else [],
            "with_levels": [name for name, each in self.classes.items() if self._takes_level(name, each.reset)],
        }

    def _takes_level(self, name: str, reset: Callable[..., Any]) -> bool:
        """An environment that does not name the level may take any options to be its own, and fail on ours."""
        if name == self.environment:
            return "level" in inspect.signature(reset).parameters
        return "level" in _texts_in(reset)

    def schemas(self) -> list[dict[str, Any]]:
        """The tools as transformers describes them. Call it in a fork that does nothing else."""
        # It would import torch, which takes seconds, only to see whether a hint is a tensor.
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
        os.environ["TRANSFORMERS_VERBOSITY"] = "error"
        from transformers.utils import get_json_schema

        schemas = []
        for name, function in (self.functions | self.methods).items():
            try:
                schema = get_json_schema(function)
            except Exception as error:
                advice = " If it is not meant as a tool, start its name with _." if name in self.methods else ""
                raise InputError(
                    f"{self.origins[name]}: the tool '{name}' cannot be described: {str(error).rstrip('.!')}. A tool "
                    f"needs type hints, and a docstring that describes each argument under `Args:`.{advice}"
                ) from error
            # A method may be another's alias.
            schema["function"]["name"] = name
            schemas.append(schema)
        return schemas


def _load_tool(reference: str) -> Callable[..., Any]:
    if not names_function(reference):
        from verigrad.envs.episodes.python_tool import python

        return python
    function = load_function(reference, afresh=False)
    if not inspect.isroutine(inspect.unwrap(function)):
        raise InputError(f"{reference}: a tool must be a function. A class goes in episodes.environment.")
    return function


def _is_tool(name: str, method: Callable[..., Any]) -> bool:
    """As in TRL, except for a `close` with no docstring. TRL would refuse that, and here it cleans up."""
    if name == "close":
        return bool(method.__doc__)
    return not name.startswith("_") and name not in ("reset", "get_reward")


def _refuse_unfit_class(name: str, kind: type[Any], *, takes_steps: bool) -> None:
    if not callable(getattr(kind, "reset", None)):
        raise InputError(f"{name}: has no method `reset`, which starts an episode.")
    if takes_steps and not callable(getattr(kind, "step", None)):
        raise InputError(
            f"{name}: has no method `step`, which an environment in tasks.sources needs. "
            "A class whose methods are tools goes in episodes.environment, and may be a source only if it is that one."
        )
    try:
        inspect.signature(kind).bind()
    except TypeError as error:
        raise InputError(f"{name}: is made without arguments, but is {error}. Give it a default.") from error
    except ValueError:
        # A compiled class may have no signature.
        return


def _names_read_by(kind: type[Any]) -> list[str]:
    """The parameters of `reset`, and the texts in its body, among which are the keys that it takes from `**kwargs`."""
    names = []
    # It may pass its `**kwargs` on to a base's.
    for reset in filter(callable, (getattr(base, "reset", None) for base in kind.__mro__)):
        parameters = list(inspect.signature(reset).parameters.values())[1:]
        names += [each.name for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
        if not any(each.kind is each.VAR_KEYWORD for each in parameters):
            break
        names += _texts_in(reset)
    return names


def _texts_in(function: Callable[..., Any]) -> list[str]:
    constants = [getattr(inspect.unwrap(function), "__code__", None)]
    for each in constants:
        constants += each.co_consts if inspect.iscode(each) else each if isinstance(each, tuple) else ()
    return [each for each in constants if isinstance(each, str)]
