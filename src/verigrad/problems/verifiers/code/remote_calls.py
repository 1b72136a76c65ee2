"""Runs inside two sandboxes: one holds the answer, and the other holds the tests and calls the answer through a pipe.

Only JSON crosses. The tests build their values from it themselves, so no code of the answer's takes part in a
comparison. An object that is not plain data stays with the answer, and the tests get a handle that equals nothing else.
"""

from __future__ import annotations

import builtins
import json
import os
import sys
from collections import Counter, OrderedDict, deque
from types import ModuleType

# Importing typing would add a tenth to the cost of each answer.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

ANSWER_FILE = "<answer>"
# The first byte of each line from the tests, which says whether it is for the answer or for the verifier.
FOR_ANSWER, FOR_VERIFIER = b"?", b"!"
# The name under which the tests find the context manager that goes around each of them.
CASE = "_verigrad_case"
_MOST_CHARACTERS = 200
# Subclasses come before their bases.
_MAPPINGS = {"Counter": Counter, "OrderedDict": OrderedDict, "dict": dict}
_COLLECTIONS = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset, "deque": deque}
_BYTES = {"bytes": bytes, "bytearray": bytearray}
# Their modules are slow to import, and are imported only if such a value turns up.
_SPELLED = {"Decimal": "decimal", "Fraction": "fractions"}
_TIMES = ("datetime", "date", "time")
# What the tests may do with an object of the answer's, besides calling it.
_ACTIONS: dict[str, Callable[..., Any]] = {
    "get": getattr,
    "set": setattr,
    "item": lambda own, key: own[key],
    "len": len,
    "list": list,
    "bool": bool,
    "str": str,
}


def encode(value: Any, other: Callable[[Any], Any]) -> Any:
    """A value as JSON can hold it. `other` stands in for what is not plain data."""
    if value is None or isinstance(value, str | float | int):
        return value
    for name, mapping in _MAPPINGS.items():
        if isinstance(value, mapping):
            return [name, [[encode(key, other), encode(item, other)] for key, item in value.items()]]
    for name, collection in _COLLECTIONS.items():
        if isinstance(value, collection):
            return [name, [encode(item, other) for item in value]]
    name, module = type(value).__name__, type(value).__module__
    if isinstance(value, bytes | bytearray):
        return ["bytes" if isinstance(value, bytes) else "bytearray", value.hex()]
    if isinstance(value, complex):
        return ["complex", [value.real, value.imag]]
    if isinstance(value, range):
        return ["range", [value.start, value.stop, value.step]]
    if _SPELLED.get(name) == module or (module == "datetime" and name in _TIMES):
        return [name, str(value)]
    if (module, name) == ("datetime", "timedelta"):
        return [name, [value.days, value.seconds, value.microseconds]]
    return ["object", other(value)]


def decode(data: Any, other: Callable[[Any], Any]) -> Any:
    if data is None or isinstance(data, str | float | int):
        return data
    name, content = data
    if name in _MAPPINGS:
        return _MAPPINGS[name]({decode(key, other): decode(item, other) for key, item in content})
    if name in _COLLECTIONS:
        return _COLLECTIONS[name](decode(item, other) for item in content)
    if name in _BYTES:
        return _BYTES[name](bytes.fromhex(content))
    if name in ("complex", "range"):
        return getattr(builtins, name)(*content)
    if name in _SPELLED:
        return getattr(__import__(_SPELLED[name]), name)(content)
    if name in _TIMES:
        return getattr(__import__("datetime"), name).fromisoformat(content)
    if name == "timedelta":
        return __import__("datetime").timedelta(*content)
    return other(content)


class _Pipe:
    """Takes over the standard streams. What the code prints goes to standard error, and it finds nothing to read."""

    def __init__(self) -> None:
        # Nothing more is sent until this has been answered.
        self.job: dict[str, Any] = json.loads(sys.stdin.buffer.readline())
        self._in, self._out = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
        os.dup2(os.open("/dev/stdin", os.O_RDONLY | os.O_CREAT), 0)
        os.dup2(2, 1)
        # The code may replace what the json module holds.
        self._dumps, self._loads = json.JSONEncoder().encode, json.JSONDecoder().decode

    def send(self, message: Any, prefix: bytes = b"") -> None:
        self._out.write(prefix + self._dumps(message).encode() + b"\n")
        self._out.flush()

    def receive(self) -> Any:
        line = self._in.readline()
        if not line:
            os._exit(0)
        return self._loads(line.decode())


def _described(error: BaseException) -> str:
    """The error, and the answer's last line on the way to it."""
    place, step = "", error.__traceback__
    while step:
        if step.tb_frame.f_code.co_filename == ANSWER_FILE:
            place = f" (line {step.tb_lineno})"
        step = step.tb_next
    return _short(f"{type(error).__name__}: {error}".removesuffix(": ")) + place


def _short(text: str) -> str:
    return text if len(text) <= _MOST_CHARACTERS else text[:_MOST_CHARACTERS] + "..."


def _new_module(name: str, sources: list[str]) -> ModuleType:
    if any("random" in source for source in sources):
        __import__("random").seed(0)
    sys.modules[name] = ModuleType(name)
    return sys.modules[name]


class _Answer:
    """The answer's side. The answer can change any of this, and gains nothing but a choice of what it returns."""

    def __init__(self, pipe: _Pipe, job: dict[str, Any]) -> None:
        self._pipe, self._job = pipe, job
        self._objects: list[Any] = [_new_module("solution", [job["preamble"], job["code"]])]

    def serve(self) -> None:
        try:
            exec(compile(self._job["preamble"], "<prompt>", "exec"), vars(self._objects[0]))
            exec(compile(self._job["code"], ANSWER_FILE, "exec"), vars(self._objects[0]))
            self._pipe.send(None)
        except Exception as error:
            self._pipe.send(_described(error))
        while True:
            request = self._pipe.receive()
            try:
                self._pipe.send(self._reply_to(*request))
            except Exception as error:
                kind = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
                self._pipe.send({"raised": kind.__name__, "text": _described(error)})

    def _reply_to(self, action: str, number: int, given: Any) -> dict[str, Any]:
        target = self._objects[number]
        arguments, keywords = decode(given, self._objects.__getitem__)
        if action == "find":
            value = self._find(*arguments)
        elif action == "call":
            value = target(*arguments, **keywords)
        else:
            value = _ACTIONS[action](target, *arguments)
        reply = {"value": encode(value, self._keep)}
        if action == "call" and value is None:
            reply["arguments"] = encode(arguments, self._keep)
        return reply

    def _find(self, name: str) -> Any:
        names = vars(self._objects[0])
        if name in names:
            return names[name]
        # As LeetCode's tasks have it.
        if hasattr(names.get("Solution"), name):
            return getattr(names["Solution"](), name)
        raise NameError(f"the answer does not define {name}")

    def _keep(self, value: Any) -> list[Any]:
        self._objects.append(value)
        return [len(self._objects) - 1, type(value).__name__]


class _UnfitTestError(BaseException):
    """A fault of the tests' own, which no `except Exception` of theirs may hide."""


class _Handle:
    """Stands for an object of the answer's. It equals only itself, and takes no part in arithmetic or ordering."""

    _tests: _Tests
    _number: int
    _label: str

    def __init__(self, tests: _Tests, number: int, label: str) -> None:
        vars(self).update(_tests=tests, _number=number, _label=label)

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        return self._tests.call(self._label, self._number, arguments, keywords)

    def __getattr__(self, name: str) -> Any:
        # Python's own protocols, such as copying, stay on this side.
        if name.startswith("__"):
            raise AttributeError(name)
        return _named(self._tests.ask("get", self._number, name), name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._tests.ask("set", self._number, name, value)

    def __getitem__(self, key: Any) -> Any:
        return self._tests.ask("item", self._number, key)

    def __iter__(self) -> Any:
        return iter(self._tests.ask("list", self._number))

    def __len__(self) -> Any:
        return self._tests.ask("len", self._number)

    def __bool__(self) -> bool:
        return self._tests.ask("bool", self._number) is True

    def __str__(self) -> Any:
        return self._tests.ask("str", self._number)

    def __repr__(self) -> str:
        return f"<{self._label} object>"


def _named(value: Any, name: str) -> Any:
    """Have feedback call a function by its name."""
    return _Handle(value._tests, value._number, name) if isinstance(value, _Handle) else value


class _Case:
    """Reports how the statements inside it went, and lets the tests go on."""

    def __init__(self, tests: _Tests, number: int) -> None:
        self._tests, self._number = tests, number

    def __enter__(self) -> None:
        self._tests.last_call = None

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> bool:
        if isinstance(error, _UnfitTestError | ImportError):
            return False
        self._tests.report({"case": self._number} | ({} if error is None else self._tests.account_of(error)))
        return True


class _Tests:
    """The tests' side. It trusts nothing in a reply."""

    def __init__(self, pipe: _Pipe, job: dict[str, Any]) -> None:
        self._pipe, self._job = pipe, job
        # The function's name, its arguments as they were sent, and the reply.
        self.last_call: tuple[str, Any, Any] | None = None

    def run(self) -> None:
        names = vars(_new_module("tests", [self._job["preamble"], self._job["tests"]]))
        names[CASE] = lambda number: _Case(self, number)
        try:
            try:
                exec(compile(self._job["preamble"], "<prompt>", "exec"), names)
            except Exception as error:
                raise _UnfitTestError(_described(error)) from error
            entry, *others = self._job["names"]
            # The prompt defines the function under test too, and `import *` may have given some of the others.
            for name in (entry, *(name for name in others if name not in names)):
                names[name] = _named(self.ask("find", 0, name), name)
            exec(compile(self._job["tests"], "<tests>", "exec"), names)
            self.report({"finished": True})
        except (_UnfitTestError, ImportError) as error:
            self.report({"unfit": str(error)})
        except BaseException as error:
            self.report({"finished": False} | self.account_of(error))

    def report(self, message: dict[str, Any]) -> None:
        self._pipe.send(message, FOR_VERIFIER)

    def ask(self, action: str, number: int, *arguments: Any) -> Any:
        return self._value_in(self._reply_to(action, number, encode([arguments, {}], self._number_of)))

    def call(self, name: str, number: int, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        given = encode([arguments, keywords], self._number_of)
        reply = self._reply_to("call", number, given)
        self.last_call = name, given, reply
        value = self._value_in(reply)
        # Only a function that returns nothing changes its arguments here. Any other could empty the list from which
        # a test works out what to expect, and return what suits that.
        if value is None:
            for own, changed in zip(arguments, decode(reply["arguments"], self._handle), strict=True):
                if type(own) is type(changed) and isinstance(own, list | dict | set | deque | bytearray):
                    own.clear()
                    (own.update if isinstance(own, dict | set) else own.extend)(changed)
        return value

    def account_of(self, error: BaseException) -> dict[str, Any]:
        """The kind of an error, which says nothing of the test, and the whole story, which does."""
        story = ""
        if self.last_call:
            name, given, reply = self.last_call
            try:
                arguments, keywords = decode(given, lambda number: _Handle(self, number, "an"))
                shown = [*map(repr, arguments), *(f"{key}={item!r}" for key, item in keywords.items())]
                story = f"{name}({_short(', '.join(shown))}) "
                if "raised" in reply:
                    return {"failed": type(error).__name__, "story": story + f"raised {str(reply['text'])[:300]}"}
                story += f"returned {_short(repr(self._value_in(reply)))}"
            except Exception:
                story = ""
        if not (story and isinstance(error, AssertionError)):
            story = ", and then ".join(filter(None, [story, getattr(error, "from_answer", "") or _described(error)]))
        return {"failed": type(error).__name__, "story": story}

    def _reply_to(self, action: str, number: int, given: Any) -> Any:
        self._pipe.send([action, number, given], FOR_ANSWER)
        return self._pipe.receive()

    def _value_in(self, reply: Any) -> Any:
        if "raised" not in reply:
            return decode(reply["value"], self._handle)
        kind = getattr(builtins, str(reply["raised"]), None)
        # These would end a test's loop early, pass for the tests' own fault, or need other arguments.
        unsafe = (StopIteration, StopAsyncIteration, ImportError, UnicodeError, ExceptionGroup)
        if not (isinstance(kind, type) and issubclass(kind, Exception)) or issubclass(kind, unsafe):
            kind = ValueError if isinstance(kind, type) and issubclass(kind, UnicodeError) else RuntimeError
        text = str(reply["text"])[:300]
        error = kind(text.partition(": ")[2].rpartition(" (line ")[0])
        vars(error)["from_answer"] = text
        raise error

    def _handle(self, content: Any) -> _Handle:
        number, label = content
        return _Handle(self, int(number), str(label)[:50])

    def _number_of(self, value: Any) -> int:
        if not isinstance(value, _Handle):
            raise _UnfitTestError(f"a test hands the answer a {type(value).__name__}, and only plain data can cross")
        return value._number


def main() -> None:
    sys.set_int_max_str_digits(0)
    pipe = _Pipe()
    job = pipe.job
    if "tests" in job:
        _Tests(pipe, job).run()
    else:
        _Answer(pipe, job).serve()


if __name__ == "__main__":
    main()
