"""What every notation for tool calls shares: schemas, OpenAI's messages, and the limits on a call."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from verigrad.types import Message, ToolCall
from verigrad.util.errors import InputError

# The `function` part of each tool's JSON schema, by the tool's name.
Tools = Mapping[str, Mapping[str, Any]]

MAX_CALL_CHARACTERS = 100_000
MAX_DEPTH = 32
CUT_OFF = "The call was not finished."
TOO_LONG = f"The call is longer than {MAX_CALL_CHARACTERS} characters."


class Found(NamedTuple):
    """A call, and where it stands in a text."""

    call: ToolCall
    start: int
    end: int


class CallError(Exception):
    """Why a call cannot be read, in words for the model."""


def read_schemas(listed: Any) -> list[Mapping[str, Any]]:
    """The schemas in a task file's `tools` column: a list or its JSON text, with or without OpenAI's wrapper."""
    try:
        listed = json.loads(listed) if isinstance(listed, str) and listed else listed or []
        functions = [dict(tool.get("function", tool)) for tool in listed]
        for function in functions:
            parameters = function.get("parameters") or {}
            if not isinstance(function["name"], str) or not isinstance(parameters.get("required") or [], list):
                raise TypeError
            if properties := parameters.get("properties"):
                # Parquet gives each tool the parameters of all the others, as nulls.
                own = {key: {**schema} for key, schema in properties.items() if schema is not None}
                function["parameters"] = {**parameters, "properties": own}
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise InputError("its `tools` must be a list of JSON schemas, each with a `name` and `parameters`.") from error
    return [{"type": "function", "function": function} for function in functions]


def by_name(schemas: Sequence[Mapping[str, Any]]) -> Tools:
    functions = [schema.get("function", schema) for schema in schemas]
    return {function["name"]: function for function in functions}


def types_of(schema: Any) -> list[str]:
    """The JSON types that a parameter's schema allows. It is empty if the schema names none."""
    if not isinstance(schema, Mapping):
        return []
    kind = schema.get("type")
    kinds = [each for each in (kind if isinstance(kind, list) else [kind]) if isinstance(each, str)]
    kinds += [each for choice in schema.get("anyOf") or schema.get("oneOf") or () for each in types_of(choice)]
    return list(dict.fromkeys([*kinds, *(["null"] if kinds and schema.get("nullable") else [])]))


def checked_call(name: str, arguments: Any) -> ToolCall:
    """The call, or its fault if its arguments could not be stored as a JSON object."""
    if not isinstance(arguments, dict):
        return ToolCall(name, {}, "The arguments must be an object, with a name for each.")
    level: list[Any] = [arguments]
    for _ in range(MAX_DEPTH):
        inner = (item for each in level for item in (each.values() if isinstance(each, dict) else each))
        level = [item for item in inner if isinstance(item, dict | list)]
        if not level:
            break
    else:
        return ToolCall(name, {}, f"The arguments are nested more than {MAX_DEPTH} deep.")
    try:
        name.encode()
        stored = json.dumps(arguments, allow_nan=False, ensure_ascii=False).encode()
    except (TypeError, ValueError):
        return ToolCall(name.encode(errors="replace").decode(), {}, "The call has a value that JSON cannot hold.")
    return ToolCall(name, json.loads(stored))


def calls_of(message: Message) -> list[ToolCall]:
    """A message's calls. OpenAI gives their arguments as JSON text, and transformers as an object."""
    calls = []
    for entry in message.get("tool_calls") or ():
        function = entry.get("function", entry)
        arguments = function.get("arguments") or {}
        try:
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        except ValueError:
            arguments = None
        if not isinstance(arguments, dict):
            raise InputError(f"The arguments of a call of '{function['name']}' are not a JSON object.")
        calls.append(ToolCall(function["name"], arguments))
    return calls
