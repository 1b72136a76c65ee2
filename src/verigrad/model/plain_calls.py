"""Our own notation for tools, calls and results. It needs no tokenizer, and any model can imitate it.

Call: city("Ann")
Result: Paris
"""

import ast
import json
import keyword
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from verigrad.model.tool_calls import (
    CUT_OFF,
    MAX_CALL_CHARACTERS,
    TOO_LONG,
    CallError,
    Found,
    Tools,
    calls_of,
    checked_call,
    types_of,
)
from verigrad.types import Message, ToolCall

CALL, RESULT = "Call:", "Result:"
_HOW = f'Write a call on a line of its own, as in {CALL} name("text", 2).'
_BEGINNING = re.compile(rf"^[ \t]*{CALL}[ \t]*(?P<name>[\w.-]*)[ \t]*", re.MULTILINE)
_REST_OF_LINE = re.compile(r".*\n?")
# What counts in finding where a call ends. A lone quote, as in O'Brien, begins no string.
_BRACKET_OR_STRING = re.compile(
    r'"""(?:\\[\s\S]|[^\\])*?(?:"""|\\?\Z)'
    r"|'''(?:\\[\s\S]|[^\\])*?(?:'''|\\?\Z)"
    r'|"(?:\\.|[^"\\\n])*+"'
    r"|'(?:\\.|[^'\\\n])*+'"
    rf"|[()]|\n(?=[ \t]*{CALL})"
)
_BARE_ARGUMENT = re.compile(r"(?:(?P<key>\w+) *= *)?(?P<words>[^\s\"'=()\[\]{}][^\n\"=()\[\]{}]*)")
_CONSTANTS = {"true": True, "false": False, "null": None}
_PYTHON_TYPES = {"string": "str", "integer": "int", "number": "float", "boolean": "bool", "array": "list"}
_PYTHON_TYPES |= {"object": "dict", "null": "None"}


def transcript_text(transcript: Sequence[Message]) -> str:
    """An episode in a compact form for people and for hints. What an environment said begins with `User:`."""
    lines = []
    for message in transcript:
        if message["role"] == "assistant":
            lines.append(_turn_as_written(message))
        else:
            label = RESULT if message["role"] == "tool" else f"{message['role'].capitalize()}:"
            # Its further lines are indented, or they would pass for the model's.
            said = (message.get("content") or "").replace("\n", "\n" + " " * (len(label) + 1))
            lines.append(f"{label} {said}".rstrip())
    return "\n".join(filter(None, lines))


def _turn_as_written(message: Message) -> str:
    """As `turn_text`, but a call that could not be read is shown as the model wrote it."""
    pairs = zip(message.get("tool_calls") or (), calls_of(message), strict=True)
    calls = [entry.get("written") or write_call(call, {}) for entry, call in pairs]
    return _with_calls(message, calls)


def whole_text(completion: str | None, transcript: str | None) -> str:
    """All that followed an episode's prompt, from its columns of these names."""
    return transcript_text(json.loads(transcript)) if transcript else completion or ""


def describe_tools(tools: Tools) -> str:
    """What a system message says of the tools."""
    lines = [f"To use a tool, write a line such as {CALL} name(arguments)", "Tools:"]
    for name, function in tools.items():
        parameters, required = _parameters(function)
        signature = ", ".join(_describe_parameter(key, each, key in required) for key, each in parameters.items())
        notes = [function.get("description")]
        notes += [f"{key}: {each['description']}" for key, each in parameters.items() if each.get("description")]
        lines.append(" ".join(f"{name}({signature}) {' '.join(map(str, filter(None, notes)))}".split()))
    return "\n".join(lines)


def _parameters(function: Mapping[str, Any]) -> tuple[Mapping[str, Any], Sequence[str]]:
    schema = function.get("parameters") or {}
    return schema.get("properties") or {}, schema.get("required") or ()


def _describe_parameter(key: str, schema: Mapping[str, Any], is_required: bool) -> str:
    kind = _describe_type(schema)
    return key + (f": {kind}" if kind else "") + ("" if is_required else " = ...")


def _describe_type(schema: Mapping[str, Any]) -> str:
    if schema.get("enum"):
        return " | ".join(map(_json, schema["enum"]))
    if types_of(schema) == ["array"] and isinstance(schema.get("items"), Mapping):
        return f"list[{_describe_type(schema['items'])}]".removesuffix("[]")
    return " | ".join(_PYTHON_TYPES.get(kind, kind) for kind in types_of(schema))


def turn_text(message: Message, tools: Tools) -> str:
    """A turn of the model's, with a line for each call after its content."""
    return _with_calls(message, [write_call(call, tools) for call in calls_of(message)])


def _with_calls(message: Message, calls: Sequence[str]) -> str:
    content = message.get("content") or ""
    return "\n".join(filter(None, [content.rstrip(), *calls])) if calls else content


def write_call(call: ToolCall, tools: Tools) -> str:
    """Required arguments go by position, which costs the fewest tokens, and the others by name."""
    parameters, required = _parameters(tools.get(call.name, {}))
    if call.name not in tools:
        parameters = _numbered(len(call.arguments))
        required = list(parameters)
    named, written = dict(call.arguments), []
    for key in parameters:
        if key not in named or key not in required:
            break
        written.append(_write_value(named.pop(key)))
    if all(key.isidentifier() and not keyword.iskeyword(key) for key in named):
        written += [f"{key}={_write_value(value)}" for key, value in named.items()]
    else:
        written.append(f"**{_json(named)}")
    return f"{CALL} {call.name}({', '.join(written)})"


def _numbered(count: int) -> Mapping[str, Any]:
    """Stands for the parameters of a tool that does not exist, so that its arguments are kept as "1", "2" and so on."""
    return {str(place + 1): {} for place in range(count)}


def _write_value(value: Any) -> str:
    if isinstance(value, str) and "\n" in value and not re.search(r'"""|["\\]\Z|[\0\r]', value):
        return ("r" if "\\" in value else "") + f'"""{value}"""'
    return _json(value)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def find_calls(text: str, tools: Tools) -> Iterator[Found]:
    """Each call in a turn's content."""
    position = 0
    while beginning := _BEGINNING.search(text, position):
        name, start = beginning["name"], beginning.end()
        has_arguments = bool(name) and text.startswith("(", start)
        end, is_closed = end_of_arguments(text, start) if has_arguments else (start, False)
        rest = _REST_OF_LINE.match(text, end)
        assert rest
        position = rest.end()
        if has_arguments and not is_closed:
            call = ToolCall(name, {}, CUT_OFF)
        elif not has_arguments or rest[0].strip() not in ("", "."):
            call = ToolCall(name, {}, f"The call could not be read. {_HOW}")
        else:
            call = read_call(name, text[start:end], tools)
        yield Found(call, beginning.start(), position)


def end_of_arguments(text: str, start: int) -> tuple[int, bool]:
    """Where the bracket that opens at `start` ends, and whether it was closed there."""
    depth = 0
    for piece in _BRACKET_OR_STRING.finditer(text, start):
        if piece[0] == "\n":
            return piece.start(), False
        depth += {"(": 1, ")": -1}.get(piece[0], 0)
        if depth == 0:
            return piece.end(), True
    return len(text), False


def read_call(name: str, arguments: str, tools: Tools) -> ToolCall:
    """A call whose `arguments` are in Python's syntax, with their brackets. Nothing in them is evaluated."""
    if len(arguments) > MAX_CALL_CHARACTERS:
        return ToolCall(name, {}, TOO_LONG)
    parameters, _ = _parameters(tools.get(name, {}))
    try:
        source, call = _parse(arguments)
        if name not in tools:
            parameters = _numbered(len(call.args))
        if len(call.args) > len(parameters):
            raise CallError(f"{name} takes {len(parameters)} argument(s), and was given {len(call.args)}.")
        given = list(zip(parameters, call.args, strict=False))
        for named in call.keywords:
            given += [(named.arg, named.value)] if named.arg else _entries(named.value, source)
        values = {key: _argument(node, source, parameters.get(key, {})) for key, node in given}
        if len(values) < len(given):
            raise CallError("An argument is given twice.")
    except CallError as error:
        return ToolCall(name, {}, str(error))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return ToolCall(name, {}, "The arguments could not be read. Put text in quotes, and commas between arguments.")
    return checked_call(name, values)


def _parse(arguments: str) -> tuple[str, ast.Call]:
    try:
        return _parse_python(f"f{arguments}")
    except SyntaxError:
        # Perhaps a text of several words has no quotes.
        bare = [_BARE_ARGUMENT.fullmatch(piece.strip()) for piece in arguments[1:-1].split(",")]
        if not all(bare):
            raise
    quoted = []
    for each in filter(None, bare):
        is_value = re.fullmatch(r"-?(0|[1-9]\d*)(\.\d+)?|[Tt]rue|[Ff]alse|null|None", each["words"])
        quoted.append((f"{each['key']}=" if each["key"] else "") + (each["words"] if is_value else repr(each["words"])))
    return _parse_python(f"f({', '.join(quoted)})")


def _parse_python(source: str) -> tuple[str, ast.Call]:
    with warnings.catch_warnings():
        # Of an escape such as \d, which stays as it is.
        warnings.simplefilter("ignore")
        call = ast.parse(source, mode="eval").body
    if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Name):
        raise SyntaxError
    return source, call


def _argument(node: ast.expr, source: str, schema: Mapping[str, Any]) -> Any:
    value = _value(node, source)
    if isinstance(value, int | float) and set(types_of(schema)) - {"null"} == {"string"}:
        # To a tool that takes text, 42 is a bare word.
        return ast.get_source_segment(source, node)
    return value


def _value(node: ast.expr, source: str) -> Any:
    match node:
        case ast.Constant(value=str() | int() | float() | None as value):
            return value
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() as number)):
            return -number
        case ast.Name(id=word):
            return _CONSTANTS.get(word, word)
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return [_value(item, source) for item in items]
        case ast.Dict():
            return {key: _value(item, source) for key, item in _entries(node, source)}
    if any(isinstance(inner, ast.Call) for inner in ast.walk(node)):
        raise CallError("An argument cannot be another call. Make that call first, and wait for its result.")
    words = ast.get_source_segment(source, node) or ""
    if isinstance(node, ast.Starred) or not _BARE_ARGUMENT.fullmatch(words) or "'" in words:
        raise SyntaxError
    # Such as Jean-Luc or notes.txt.
    return words


def _entries(node: ast.expr, source: str) -> list[tuple[str, ast.expr]]:
    if not isinstance(node, ast.Dict) or not all(isinstance(key, ast.Constant | ast.Name) for key in node.keys):
        raise SyntaxError
    return [(str(_value(key, source)), item) for key, item in zip(node.keys, node.values, strict=True) if key]
