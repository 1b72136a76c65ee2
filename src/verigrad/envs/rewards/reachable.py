"""Take stock of all that a reward function can reach, to tell whether its calls have anything in common."""

import dis
import functools
import gc
import inspect
import sys
from collections import deque
from collections.abc import Iterator
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from verigrad.envs.rewards.outages import NOT_THE_USERS

# Packages whose functions and objects serve several threads at once, and keep nothing that a score depends on.
_THREAD_SAFE = {
    *"aiohttp anthropic backoff httpx litellm openai requests tenacity urllib3".split(),
    *"dotenv jinja2 pydantic pydantic_core yaml".split(),
}
# Of these, the functions are safe, as the standard library's are. An object may be an array that is written to.
_HAVE_SAFE_FUNCTIONS = {*sys.stdlib_module_names, *_THREAD_SAFE, "numpy", "verigrad"}
_HAVE_SAFE_OBJECTS = {
    *_THREAD_SAFE,
    *"abc asyncio.locks concurrent dataclasses datetime decimal enum fractions logging os pathlib re ssl".split(),
    *"string threading types typing".split(),
}
_VALUES = (type(None), bool, int, float, complex, str, bytes, range)
_COLLECTIONS = (list, tuple, set, frozenset, deque)
_CACHE = type(functools.cache(print))
# More than this takes too long to look through at each call.
_MOST_OBJECTS = 100_000
# A cache with few entries may hold a model. One with many remembers scores.
_MOST_LOADED = 8


class Reachable:
    """The data, objects and libraries that a function's code names, or that of the user's functions which it calls."""

    def __init__(self, function: object) -> None:
        # Equal for two stock-takings if no data has changed between them. A safe object counts as None.
        self.data: list[object] = []
        # Why the function may not be safe in several threads, whatever its data does.
        self.doubt: str | None = None
        # Whether a global or a cache is yet to be filled, which several calls at once would each do.
        self.is_still_loading = False
        self._seen: dict[int, object] = {}
        self._runs_a_loop = self._holds_async_object = False
        self._visit_all([function], self.data)
        if self._runs_a_loop and self._holds_async_object:
            self.doubt = "runs an event loop of its own"

    def _visit_all(self, waiting: list[Any], data: list[object]) -> None:
        while waiting and not self.doubt:
            value = waiting.pop()
            if type(value) in _VALUES:
                data.append(value)
            elif _is_safe_object(value):
                self._holds_async_object |= any(word in str(type(value)).lower() for word in ("async", "aiohttp"))
                data.append(None)
            elif id(value) not in self._seen:
                self._seen[id(value)] = value
                parts = list(self._parts_of(value))
                data.append(len(parts))
                waiting += parts
            if len(data) + len(waiting) > _MOST_OBJECTS:
                self.doubt = "holds too much data to watch for changes"

    def _parts_of(self, value: Any) -> Iterator[object]:
        if isinstance(value, FunctionType):
            yield from self._parts_of_function(value)
        elif isinstance(value, ModuleType):
            if self._is_the_users(value.__name__):
                yield from (each for name, each in vars(value).items() if not name.startswith("__"))
        elif isinstance(value, type):
            if self._is_the_users(value.__module__):
                yield from value.__bases__
                yield from (each for name, each in vars(value).items() if callable(each) or not _is_internal(name))
        elif isinstance(value, MethodType):
            yield from (value.__func__, value.__self__)
        elif isinstance(value, BuiltinFunctionType):
            yield value.__self__
        elif isinstance(value, functools.partial):
            yield from (value.func, value.args, value.keywords)
        elif isinstance(value, staticmethod | classmethod):
            yield value.__func__
        elif isinstance(value, property):
            yield from (value.fget, value.fset)
        elif isinstance(value, _CACHE):
            yield value.__wrapped__
            self._visit_cache(value)
        else:
            yield from self._parts_of_object(value)

    def _parts_of_function(self, function: FunctionType) -> Iterator[object]:
        if not self._is_the_users(function.__globals__.get("__name__", "")):
            yield getattr(function, "__wrapped__", None)
            return
        yield from (function.__defaults__, function.__kwdefaults__, vars(function))
        for cell in function.__closure__ or ():
            yield from gc.get_referents(cell)
        steps = _names_in(function.__code__)
        names = {name for _, name in steps}
        self._runs_a_loop |= {"asyncio", "run"} <= names
        if names & {"get_event_loop", "run_until_complete"} and not function.__code__.co_flags & inspect.CO_COROUTINE:
            self.doubt = "runs an event loop of its own"
        for operation, name in steps:
            if operation == "IMPORT_NAME" and self._is_the_users(name):
                yield sys.modules[name]
            elif operation in ("LOAD_GLOBAL", "STORE_GLOBAL"):
                yield function.__globals__.get(name)
                self.is_still_loading |= operation == "STORE_GLOBAL" and function.__globals__.get(name) is None

    def _visit_cache(self, cache: Any) -> None:
        """A cache that grows changes no score, so what it holds is looked at only for doubts."""
        size = cache.cache_info().currsize
        self.is_still_loading |= not size
        if size <= _MOST_LOADED:
            held = (each for each in gc.get_referents(cache) if type(each) is not object and each is not vars(cache))
            # A bounded cache has its entries in links of a class of its own.
            contents = [list(each.values()) if type(each) is dict else [each] for each in held]
            self._visit_all([each for group in contents for each in group if "_lru_" not in str(type(each))], [])

    def _parts_of_object(self, value: Any) -> Iterator[object]:
        kind = type(value)
        known = (object, dict, SimpleNamespace, *_COLLECTIONS, *_VALUES)
        for base in kind.__mro__:
            is_plain = base in known or base.__module__ == "collections" or _is_safe_class(base)
            if not is_plain and not _is_users_module(base.__module__):
                self.doubt = f"keeps a {base.__module__}.{base.__name__}, which may not serve several calls at once"
        if isinstance(value, dict):
            yield from (each for item in dict.items(value) for each in item)
        elif isinstance(value, _COLLECTIONS):
            yield from value
        if _is_users_module(kind.__module__) or kind is SimpleNamespace:
            yield kind
            yield from vars(value).values() if hasattr(value, "__dict__") else gc.get_referents(value)
        elif not isinstance(value, (dict, *_COLLECTIONS)):
            self.doubt = self.doubt or f"keeps a {kind.__name__}, which may not serve several calls at once"

    def _is_the_users(self, module: str) -> bool:
        """Whether to look inside a module. A library that is not known to be safe is a doubt."""
        if _is_users_module(module):
            return True
        package = module.partition(".")[0]
        if package not in _HAVE_SAFE_FUNCTIONS:
            self.doubt = f"uses {package}, which may not serve several calls at once"
        return False


@functools.cache
def _names_in(code: CodeType) -> list[tuple[str, str]]:
    """Each name that the code or a function inside it uses, with the operation that uses it."""
    names = [(step.opname, step.argval) for step in dis.get_instructions(code) if step.opcode in dis.hasname]
    inner = (name for each in code.co_consts if isinstance(each, CodeType) for name in _names_in(each))
    return list(dict.fromkeys([*names, *inner]))


def _is_users_module(name: str) -> bool:
    file = getattr(sys.modules.get(name), "__file__", None)
    return bool(file) and not str(file).startswith(NOT_THE_USERS) and "site-packages" not in str(file)


def _is_safe_class(kind: type) -> bool:
    if _is_users_module(kind.__module__) or kind is SimpleNamespace:
        return False
    is_lock = kind.__module__ == "_thread" and "lock" in kind.__name__.lower()
    return is_lock or not _HAVE_SAFE_OBJECTS.isdisjoint((kind.__module__, kind.__module__.partition(".")[0]))


def _is_safe_object(value: object) -> bool:
    return not isinstance(value, type | dict) and _is_safe_class(type(value))


def _is_internal(name: str) -> bool:
    """Whether Python or a library has put this attribute on a class."""
    return name.startswith("__") or name == "_abc_impl"
