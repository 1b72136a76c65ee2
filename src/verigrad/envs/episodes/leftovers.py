"""Find out whether an episode has left anything behind in its process. If not, the process can serve another.

A fork costs several times as much as a short episode, mostly in copying the pages that Python touches.
"""

import collections
import decimal
import enum
import functools
import gc
import inspect
import logging
import os
import re
import sys
import threading
import types
from collections.abc import Iterable
from pathlib import Path, PurePath

_LIBRARIES = (sys.prefix, sys.base_prefix, str(Path(__file__).parents[2]))
# To compare more references than this would take about as long as a fork.
_MOST_REFERENCES = 50_000
_UNCHANGING = (
    *(str, bytes, int, float, complex, range, types.NoneType, types.EllipsisType, decimal.Decimal, enum.Enum),
    *(re.Pattern, PurePath, logging.Logger, types.CodeType, types.GenericAlias, types.UnionType),
    *(types.GetSetDescriptorType, types.MemberDescriptorType, types.WrapperDescriptorType, types.MethodDescriptorType),
)
# Compiled types that keep all their state in references, which the garbage collector can list.
_TRANSPARENT = {
    *(object, dict, list, tuple, set, frozenset, collections.deque, collections.defaultdict, collections.OrderedDict),
    *(property, staticmethod, classmethod, functools.partial, types.CellType, types.MethodType, types.SimpleNamespace),
    types.BuiltinFunctionType,
}
# What Python or a library keeps in a module or a class for itself.
_BOOKKEEPING = re.compile(r"__(?!init__|call__)\w+__|_abc_impl|_field_defaults")


class Leftovers:
    """Notes all that the users' modules and classes refer to, at any depth. A library's own state is not seen."""

    def __init__(self, namespaces: Iterable[object], reseeded: Iterable[object]) -> None:
        """`namespaces` count as the users' even where they come from a library."""
        self._modules = set(sys.modules)
        own = [*namespaces, *(module for module in list(sys.modules.values()) if _is_users(module))]
        self._own_modules = {each.__name__ for each in own if isinstance(each, types.ModuleType)}
        self._surroundings = _surroundings()
        self._noted = self._note(own, {id(each) for each in reseeded})

    def may_exist(self) -> bool:
        if self._noted is None or _surroundings() != self._surroundings or threading.active_count() > 1:
            return True
        if len(sys.modules) != len(self._modules):
            if any(_is_users(sys.modules[name]) for name in sys.modules.keys() - self._modules):
                return True
            self._modules = set(sys.modules)
        for owner, before in self._noted:
            now = _references(owner)
            if len(now) != len(before) or any(new is not old for new, old in zip(now, before, strict=True)):
                return True
        return _has_children()

    def _note(self, pending: list[object], seen: set[int]) -> list[tuple[object, list[object]]] | None:
        """Each object that can change, with its references. None if there are too many, or one hides its state."""
        noted = []
        roots = {id(each) for each in pending}
        count = 0
        for each in pending:
            if id(each) in seen or (id(each) not in roots and self._is_fixed(each)):
                continue
            seen.add(id(each))
            is_definition = isinstance(each, types.ModuleType | type | types.FunctionType)
            if not (is_definition or _is_transparent(type(each))):
                return None
            references = _references(each)
            if isinstance(each, types.ModuleType | type):
                pending += [value for name, value in vars(each).items() if not _BOOKKEEPING.fullmatch(name)]
            else:
                pending += references
            if not isinstance(each, tuple | frozenset):
                noted.append((each, references))
                count += len(references) + 10
            if count > _MOST_REFERENCES:
                return None
        return noted

    def _is_fixed(self, value: object) -> bool:
        """Whether it cannot change, or is a library's code."""
        if isinstance(value, (*_UNCHANGING, types.ModuleType)):
            return True
        if isinstance(value, type | types.FunctionType):
            return value.__module__ not in self._own_modules
        return type(value).__module__ in ("typing", "__future__") or type(value).__name__ == "_tuplegetter"


def _references(owner: object) -> list[object]:
    if isinstance(owner, types.ModuleType | type):
        # Python's warnings note in a module which of them it has been given.
        return [value for name, value in vars(owner).items() if name != "__warningregistry__"]
    if isinstance(owner, types.FunctionType):
        return [owner.__defaults__, owner.__kwdefaults__, owner.__closure__, vars(owner)]
    if isinstance(owner, dict):
        return [*owner, *gc.get_referents(owner)]
    return gc.get_referents(owner)


def _is_transparent(kind: type) -> bool:
    """Whether it is written in Python, on a base that hides nothing. A compiled type has a `__new__` of its own."""
    compiled = [base for base in kind.__mro__ if inspect.isbuiltin(vars(base).get("__new__"))]
    return (kind in _TRANSPARENT or "__module__" in vars(kind)) and _TRANSPARENT.issuperset(compiled)


def _is_users(module: object) -> bool:
    file = vars(module).get("__file__") if isinstance(module, types.ModuleType) else None
    if not isinstance(file, str) or "site-packages" in file:
        return False
    return not any(Path(file).absolute().is_relative_to(folder) for folder in _LIBRARIES)


def _surroundings() -> tuple[object, ...]:
    # `os.environ` decodes each variable as it is read, which takes longer than all the rest.
    return os.getcwd(), dict(vars(os.environ)["_data"])  # noqa: PTH109


def _has_children() -> bool:
    try:
        os.waitpid(-1, os.WNOHANG)
    except ChildProcessError:
        return False
    return True
