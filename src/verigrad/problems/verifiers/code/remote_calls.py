"""Runs inside two sandboxes: one holds the answer, and the other holds the tests and calls the answer through a pipe.

Only plain data crosses. The tests build their values from it themselves, so no code of the answer's takes part in a
comparison. Any other object stays with the answer, and the tests get a handle that equals nothing else.

Two interpreters start for each answer, so this imports next to nothing: json and typing would double the cost.
"""

from __future__ import annotations

import builtins
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from types import ModuleType
    from typing import Any

ANSWER_FILE = "<answer>"
# The first byte of each line from the tests, which says whether it is for the answer or for the verifier.
FOR_ANSWER, FOR_VERIFIER = b"?", b"!"
# The name under which the tests find the context manager that goes around each of them.
CASE = "_verigrad_case"
_MOST_CHARACTERS = 200
# The types of plain data, and their modules. Each but `object` is also what its subclasses cross as.
_MODULES = {
    **dict.fromkeys("NoneType bool int float complex str bytes bytearray".split(), "builtins"),
    **dict.fromkeys("list tuple set frozenset dict range object".split(), "builtins"),
    **dict.fromkeys("Counter OrderedDict deque".split(), "collections"),
    **dict.fromkeys("datetime date time timedelta".split(), "datetime"),
    "Decimal": "decimal",
    "Fraction": "fractions",
}
_MAPPINGS = ("dict", "Counter", "OrderedDict")
_COLLECTIONS = ("list", "tuple", "set", "frozenset", "deque")
# Types that are built from some of their attributes.
_FIELDS = {
    "complex": ("real", "imag"),
    "range": ("start", "stop", "step"),
    "timedelta": ("days", "seconds", "microseconds"),
    "Fraction": ("numerator", "denominator"),
}
# What the tests may do with an object of the answer's, besides calling it.
_ACTIONS: dict[str, Callable[..., Any]] = {
    "get": getattr,
    "set": setattr,
    "item": lambda own, key: own[key],
    "len": len,
    "list": list,
    "bool": bool,
    "str": str,
    "has_instance": lambda own, value: isinstance(value, own),
}


def encode(value: Any, other: Callable[[Any], Any] = repr) -> bytes:
    """A value as one line: its type, then its text or the number of its parts, and then each part in the same way.

    `other` gives the plain data that stands for any other object.
    """
    words: list[str] = []

    def add(value: Any) -> None:
        name = next(kind.__name__ for kind in type(value).__mro__ if _MODULES.get(kind.__name__) == kind.__module__)
        if name in _COLLECTIONS:
            parts = list(value)
        elif name in _MAPPINGS:
            parts = [part for pair in value.items() for part in pair]
        elif name in _FIELDS:
            parts = [getattr(value, field) for field in _FIELDS[name]]
        elif name == "object":
            parts = [other(value)]
        elif name in ("Decimal", "datetime", "date", "time"):
            parts = [str(value)]
        else:
            words.extend((name, _text_of(name, value)))
            return
        words.extend((name, str(len(parts))))
        for part in parts:
            add(part)

    add(value)
    return " ".join(words).encode()


def _text_of(name: str, value: Any) -> str:
    if name == "str":
        return value.encode(errors="surrogatepass").hex()
    if name in ("int", "bool"):
        return hex(value)
    return "" if value is None else value.hex()


def decode(line: bytes, other: Callable[[Any], Any] = str) -> Any:
    """The value that a line spells. Whatever the line holds, only the types that are listed above are made."""
    return _next_value(iter(line.decode().rstrip("\n").split(" ")), other)


def _next_value(words: Iterator[str], other: Callable[[Any], Any]) -> Any:
    name, text = next(words, ""), next(words, "")
    if name == "NoneType":
        return None
    if name == "str":
        return bytes.fromhex(text).decode(errors="surrogatepass")
    kind = getattr(__import__(_MODULES[name]), name)
    if name in ("int", "bool"):
        return kind(int(text, 16))
    if name in ("float", "bytes", "bytearray"):
        return kind.fromhex(text)
    parts = [_next_value(words, other) for _ in range(int(text))]
    if name in _COLLECTIONS:
        return kind(parts)
    if name in _MAPPINGS:
        return kind(dict(zip(parts[::2], parts[1::2], strict=True)))
    if name == "object":
        return other(*parts)
    return getattr(kind, "fromisoformat", kind)(*parts)


class _Pipe:
    """Takes over the standard streams. What the code prints goes to standard error, and it finds nothing to read."""

    def __init__(self) -> None:
        # Nothing more is sent until this has been answered.
        self.job: dict[str, Any] = decode(sys.stdin.buffer.readline())
        self._in, self._out = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
        os.dup2(os.open("/dev/stdin", os.O_RDONLY | os.O_CREAT), 0)
        os.dup2(2, 1)

    def send(self, line: bytes) -> None:
        self._out.write(line + b"\n")
        self._out.flush()

    def receive(self) -> bytes:
        return self._in.readline() or os._exit(0)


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
    sys.modules[name] = type(sys)(name)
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
            self._pipe.send(encode(None))
        except Exception as error:
            self._pipe.send(encode(_described(error)))
        while True:
            request = self._pipe.receive()
            try:
                self._pipe.send(encode(self._reply_to(*decode(request, self._objects.__getitem__)), self._keep))
            except Exception as error:
                kind = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
                self._pipe.send(encode({"raised": kind.__name__, "text": _described(error)}))

    def _reply_to(self, action: str, number: int, arguments: Any, keywords: Any) -> dict[str, Any]:
        target = self._objects[number]
        if action == "find":
            value = self._find(*arguments)
        elif action == "call":
            value = target(*arguments, **keywords)
        else:
            value = _ACTIONS[action](target, *arguments)
        return {"value": value, "arguments": arguments if action == "call" and value is None else None}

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

    def __instancecheck__(self, value: Any) -> bool:
        return isinstance(value, _Handle) and self._tests.ask("has_instance", self._number, value) is True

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
        self.has_called = False
        # The function's name, the request and the reply, which the tests cannot have changed since.
        self.last_call: tuple[str, bytes, bytes] | None = None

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
            self.report({"finished": True, "has_called": self.has_called})
        except (_UnfitTestError, ImportError) as error:
            self.report({"unfit": str(error)})
        except BaseException as error:
            self.report({"finished": False, "has_called": self.has_called} | self.account_of(error))

    def report(self, message: dict[str, Any]) -> None:
        self._pipe.send(FOR_VERIFIER + encode(message))

    def ask(self, action: str, number: int, *arguments: Any) -> Any:
        self._pipe.send(FOR_ANSWER + encode([action, number, arguments, {}], self._number_of))
        return _value_in(decode(self._pipe.receive(), self._handle))

    def call(self, name: str, number: int, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        request = encode(["call", number, arguments, keywords], self._number_of)
        self._pipe.send(FOR_ANSWER + request)
        self.has_called = True
        self.last_call = name, request, self._pipe.receive()
        reply = decode(self.last_call[2], self._handle)
        value = _value_in(reply)
        # Only a function that returns nothing changes its arguments here. Any other could empty the list from which
        # a test works out what to expect, and return what suits that.
        if value is None:
            for own, changed in zip(arguments, reply["arguments"], strict=True):
                if type(own) is type(changed) and hasattr(type(own), "clear"):
                    own.clear()
                    (own.update if isinstance(own, dict | set) else own.extend)(changed)
        return value

    def account_of(self, error: BaseException) -> dict[str, Any]:
        """The kind of an error, which says nothing of the test, and the whole story, which does."""
        story = ""
        if self.last_call:
            name, request, line = self.last_call
            try:
                *_, arguments, keywords = decode(request, lambda number: _Handle(self, number, "an"))
                reply = decode(line, self._handle)
                shown = [*map(repr, arguments), *(f"{key}={item!r}" for key, item in keywords.items())]
                story = f"{name}({_short(', '.join(shown))}) "
                if "raised" in reply:
                    return {"failed": type(error).__name__, "story": story + f"raised {str(reply['text'])[:300]}"}
                story += f"returned {_short(repr(reply['value']))}"
            except Exception:
                story = ""
        if not (story and isinstance(error, AssertionError)):
            story = ", and then ".join(filter(None, [story, getattr(error, "from_answer", "") or _described(error)]))
        return {"failed": type(error).__name__, "story": story}

    def _handle(self, content: Any) -> _Handle:
        number, label = content
        return _Handle(self, int(number), str(label)[:50])

    def _number_of(self, value: Any) -> int:
        if not isinstance(value, _Handle):
            raise _UnfitTestError(f"a test hands the answer a {type(value).__name__}, and only plain data can cross")
        return value._number


def _value_in(reply: Any) -> Any:
    """What the answer returned. If it raised an error, the tests get the builtin one that is most like it."""
    if "raised" not in reply:
        return reply["value"]
    kind = getattr(builtins, str(reply["raised"]), None)
    # These would end a test's loop early, pass for the tests' own fault, or need other arguments.
    unsafe = (StopIteration, StopAsyncIteration, ImportError, UnicodeError, ExceptionGroup)
    if not (isinstance(kind, type) and issubclass(kind, Exception)) or issubclass(kind, unsafe):
        kind = ValueError if isinstance(kind, type) and issubclass(kind, UnicodeError) else RuntimeError
    text = str(reply["text"])[:300]
    error = kind(text.partition(": ")[2].rpartition(" (line ")[0])
    vars(error)["from_answer"] = text
    raise error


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
