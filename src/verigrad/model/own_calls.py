"""Read the tool calls that each family of models writes in a syntax of its own.

No model is known here by its name. tool_forms.py tries each syntax on the calls that a chat template writes.
"""

import ast
import json
import re
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from transformers.utils.chat_parsing.content_parsers import parse_content

from verigrad.model import plain_calls
from verigrad.model.tool_calls import CUT_OFF, MAX_CALL_CHARACTERS, TOO_LONG, Found, Tools, checked_call, types_of
from verigrad.types import ToolCall

_NOT_JSON = "The call is not valid JSON."
_UNREADABLE = "The call could not be read."
# A model may leave a line break in a string as it is.
_DECODER = json.JSONDecoder(strict=False)
_SPACE = re.compile(r"\s*")
_NAME_IN_JSON = re.compile(r'"name"\s*:\s*"([\w.-]+)"')


class Syntax(Protocol):
    @property
    def opening(self) -> str:
        """A pattern for what begins a call. It has a group `name` if it holds the tool's name."""

    @property
    def separator(self) -> str:
        """What must come between content and a call, for the call to be found."""

    def find(self, text: str, tools: Tools) -> Iterator[Found]:
        """Each call in a turn's content."""


@dataclass(frozen=True)
class JsonCalls:
    """A JSON object, which is the arguments if `opening` has named the tool, and otherwise the whole call."""

    opening: str
    closing: str = ""
    separator: str = ""

    def find(self, text: str, tools: Tools) -> Iterator[Found]:
        position = 0
        while opening := re.compile(self.opening).search(text, position):
            call, position = self._read(text, opening.groupdict().get("name"), _after_space(text, opening.end()))
            yield Found(call, opening.start(), position)

    def _read(self, text: str, name: str | None, start: int) -> tuple[ToolCall, int]:
        closing = re.compile(self.closing)
        try:
            body, length = _DECODER.raw_decode(text[start : start + MAX_CALL_CHARACTERS])
        except (ValueError, RecursionError):
            closed = None
        else:
            closed = closing.match(text, start + length)
        if not closed:
            closed = closing.search(text, start) if self.closing else None
            end = closed.end() if closed else len(text)
            named = _NAME_IN_JSON.search(text, start, end)
            fault = (
                TOO_LONG if end - start > MAX_CALL_CHARACTERS else CUT_OFF if self.closing and not closed else _NOT_JSON
            )
            return ToolCall(name or (named[1] if named else ""), {}, fault), end
        if name is not None:
            return checked_call(name, body), closed.end()
        if not isinstance(body, dict) or not isinstance(body.get("name"), str):
            return ToolCall("", {}, "The call must be an object with the tool's name."), closed.end()
        arguments: Any = next((body[key] for key in ("arguments", "parameters", "args") if key in body), {})
        return checked_call(
            body["name"], _literal(arguments) if isinstance(arguments, str) else arguments
        ), closed.end()


@dataclass(frozen=True)
class MarkedCalls:
    """A call lies between two marks, and `read` takes the tool's name and what lies between them."""

    opening: str
    closing: str
    read: Callable[[str, str, Tools], ToolCall]
    separator: str = ""

    def find(self, text: str, tools: Tools) -> Iterator[Found]:
        position = 0
        while opening := re.compile(self.opening).search(text, position):
            name, closing = opening["name"] or "", re.compile(self.closing).search(text, opening.end())
            position = closing.end() if closing else len(text)
            if not closing:
                call = ToolCall(name, {}, CUT_OFF)
            elif position - opening.end() > MAX_CALL_CHARACTERS:
                call = ToolCall(name, {}, TOO_LONG)
            elif not name:
                call = ToolCall(name, {}, _UNREADABLE)
            else:
                call = self.read(name, text[opening.end() : closing.start()], tools)
            yield Found(call, opening.start(), position)


@dataclass(frozen=True)
class PythonCalls:
    """One pair of marks holds all of a turn's calls, in Python's syntax."""

    opening: str
    closing: str
    separator: str = ""

    def find(self, text: str, tools: Tools) -> Iterator[Found]:
        position = 0
        while opening := re.compile(self.opening).search(text, position):
            position = opening.end()
            while named := re.compile(r"[\s,]*([\w.-]+)(?=\()").match(text, position):
                position, is_closed = plain_calls.end_of_arguments(text, named.end())
                if not is_closed:
                    yield Found(ToolCall(named[1], {}, CUT_OFF), opening.start(), len(text))
                    return
                call = plain_calls.read_call(named[1], text[named.end() : position], tools)
                yield Found(call, opening.start(), self._end(text, position) or position)
            if end := self._end(text, position):
                position = end
                continue
            closing = re.compile(self.closing).search(text, position)
            position = closing.end() if closing else len(text)
            yield Found(ToolCall("", {}, _UNREADABLE if closing else CUT_OFF), opening.start(), position)

    def _end(self, text: str, position: int) -> int | None:
        closing = re.compile(self.closing).match(text, _after_space(text, position))
        return closing.end() if closing else None


def _tagged_arguments(pattern: str) -> Callable[[str, str, Tools], ToolCall]:
    """A reader of arguments that each match a pattern, with the groups `key` and `value`."""
    argument = re.compile(pattern, re.DOTALL)

    def read(name: str, body: str, tools: Tools) -> ToolCall:
        schemas = (tools.get(name, {}).get("parameters") or {}).get("properties") or {}
        arguments, position = {}, _after_space(body, 0)
        while found := argument.match(body, position):
            key = found["key"].strip()
            # DeepSeek says of each value whether it is text.
            said = {"true": ["string"], "false": ["object"]}.get(found.groupdict().get("is_text", ""))
            arguments[key] = _typed(found["value"], said or types_of(schemas.get(key)))
            position = _after_space(body, found.end())
        return checked_call(name, arguments) if position == len(body) else ToolCall(name, {}, _UNREADABLE)

    return read


def _typed(text: str, types: list[str]) -> Any:
    """A value that is written without quotes, so that only its parameter's types tell 7 from "7"."""
    if "string" not in types:
        return _literal(text)
    return None if "null" in types and text in ("null", "None") else text


def _literal(text: str) -> Any:
    """The value of a literal of JSON's or Python's, or else the text."""
    try:
        return _DECODER.decode(text)
    except (ValueError, RecursionError):
        pass
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.literal_eval(text.strip())
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return text


def _gemma_arguments(name: str, body: str, tools: Tools) -> ToolCall:
    quote = '<|"|>'
    pieces = body.split(quote)
    # Some of its templates write null as Python does.
    pieces[::2] = [re.sub(r"\bNone\b(?!:)", "null", piece) for piece in pieces[::2]]
    try:
        arguments = parse_content(
            quote.join(pieces), "json", {"string_delims": [[quote, quote]], "unquoted_keys": True}
        )
    except (ValueError, RecursionError):
        return ToolCall(name, {}, _UNREADABLE)
    return checked_call(name, arguments)


def _after_space(text: str, position: int) -> int:
    space = _SPACE.match(text, position)
    return space.end() if space else position


_DSML = "\uff5cDSML\uff5c"
_NEW_CHANNEL = r"(?:\A|(?<=<\|start\|>assistant))"
_NAME = r"(?P<name>[\w.-]+)"
SYNTAXES: tuple[Syntax, ...] = (
    # Qwen 2.5 and 3.
    JsonCalls(r"<tool_call>", r"\s*</tool_call>"),
    # Qwen 3.5, Qwen Coder and Nemotron.
    MarkedCalls(
        rf"<tool_call>(?:\s*<function={_NAME}>)?",
        r"(?:</function>\s*)?</tool_call>",
        _tagged_arguments(r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"),
    ),
    # GLM and Laguna.
    MarkedCalls(
        rf"<tool_call>\s*{_NAME}?",
        r"</tool_call>",
        _tagged_arguments(r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>"),
    ),
    # Llama 3, where only its keys tell a call from an answer in JSON.
    JsonCalls(r'(?m)^(?=\{\s*(?:"type":\s*"function",\s*)?"name":\s*"[^"]*",\s*"parameters")', separator="\n"),
    # gpt-oss, which names the tool before or after the channel.
    JsonCalls(
        rf"{_NEW_CHANNEL}(?:<\|channel\|>\w+)? ?to=functions\.{_NAME}"
        r"(?:<\|channel\|>)?[\w ]*(?:<\|constrain\|>\w*)?(?:<\|message\|>)?"
    ),
    # Gemma 4.
    MarkedCalls(rf"<\|tool_call>(?:call:{_NAME})?", r"<tool_call\|>", _gemma_arguments),
    # Mistral.
    JsonCalls(r"\[TOOL_CALLS\](?P<name>[\w.-]*)(?:\[ARGS\])?"),
    # DeepSeek V4.
    MarkedCalls(
        rf'<{_DSML} ?(?:\w*calls>\s*<{_DSML} ?)?invoke name="{_NAME}">',
        rf"</{_DSML} ?invoke>(?:\s*</{_DSML} ?\w*calls>)?",
        _tagged_arguments(
            rf'<{_DSML} ?parameter name="(?P<key>[^"]+)" string="(?P<is_text>\w+)">(?P<value>.*?)</{_DSML} ?parameter>'
        ),
    ),
    # Muse, where each call is a message of its own.
    MarkedCalls(
        rf'{_NEW_CHANNEL} ?to=[\w.-]+<\|message\|>\s*<atem:function_calls>(?:\s*<atem:invoke name="{_NAME}">)?',
        r"</atem:invoke>\s*</atem:function_calls>(?:<\|eom\|><\|start\|>assistant)?",
        _tagged_arguments(r'<atem:parameter name="(?P<key>[^"]+)">(?P<value>.*?)</atem:parameter>'),
    ),
    # Inkling.
    JsonCalls(
        r"(?:\A|(?<=<\|message_model\|>))[\w.-]*<\|content_invoke_tool_json\|>",
        r"\s*<\|end_message\|>(?:<\|message_model\|>)?",
    ),
    # LFM2, and OLMo 3.
    PythonCalls(r"<\|tool_call_start\|>\[?", r"\]?<\|tool_call_end\|>"),
    PythonCalls(r"<function_calls>", r"</function_calls>"),
)
