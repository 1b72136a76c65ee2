"""The form in which a model is told of tools, calls them and gets their results: its own, or our plain one.

A model has a form of its own if its chat template shows all three, and the calls that it writes can be read back.
"""

import functools
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from verigrad.model import plain_calls
from verigrad.model.chat_template import CONTENT, QUESTION, ChatTemplate
from verigrad.model.own_calls import SYNTAXES, Syntax
from verigrad.model.tool_calls import Found, Tools, by_name, calls_of
from verigrad.types import Message, ToolCall
from verigrad.util.errors import InputError

_TOOL, _DESCRIPTION, _RESULT = "verigrad_tool", "verigradDescribes", "verigradReturns"
_ARGUMENTS = {"text": "7", "words": "a b", "number": 2, "flag": False, "nested": {"items": [1, "c"]}}
_TYPES = {"text": "string", "words": "string", "number": "integer", "flag": "boolean", "nested": "object"}
_PARAMETERS = {
    "type": "object",
    "properties": {key: {"type": kind, "description": key} for key, kind in _TYPES.items()},
    "required": list(_TYPES),
}
_SCHEMAS = [{"type": "function", "function": {"name": _TOOL, "description": _DESCRIPTION, "parameters": _PARAMETERS}}]
_CALL = ToolCall(_TOOL, _ARGUMENTS)
_ASKING = {"role": "user", "content": QUESTION}


class PlainForm:
    """Calls are lines of a turn's text, and results are a user's turn."""

    # Special tokens that belong to a call, and what begins a call that is a channel of its own.
    mark_ids: frozenset[int] = frozenset()
    channel: re.Pattern[str] | None = None

    def __init__(self, template: ChatTemplate, *, chat: bool) -> None:
        self._template = template
        # Outside a chat, a result is a line that is neither a question nor an answer.
        self._result_role = "user" if chat else "tool"

    def find(self, text: str, tools: Tools) -> Iterator[Found]:
        return plain_calls.find_calls(text, tools)

    def messages(self, messages: Sequence[Message], tools: Tools) -> list[Message]:
        """Messages with calls and results, as any template can show them."""
        shown: list[Message] = []
        for previous, message in itertools.pairwise([{"role": ""}, *messages]):
            role, content = message["role"], message.get("content") or ""
            if role == "assistant":
                content = plain_calls.turn_text(message, tools)
            elif role == "tool":
                role = self._result_role
                content = self._template.strict.escape(f"{plain_calls.RESULT} {content}".rstrip())
            # Some templates refuse two turns of the user's in a row.
            if previous["role"] == "tool" and shown[-1]["role"] == role:
                shown[-1]["content"] += f"\n{content}"
            else:
                shown.append({"role": role, "content": content})
        return shown


class OwnForm:
    """The template is given tools, calls and results, and writes them as the model was trained to see them."""

    def __init__(self, template: ChatTemplate, syntax: Syntax, turn: str) -> None:
        """`turn` is what the template writes between a question and the result of one call."""
        self._template, self._syntax = template, syntax
        (found,) = self.find(turn, by_name(_SCHEMAS))
        self.sample = turn[found.start : found.end]
        names = template.strict.ids
        self.mark_ids = frozenset(number for name, number in names.items() if name in self.sample)
        self.channel = re.compile(syntax.opening) if template.marks and template.marks.header else None

        # A turn with calls may end in a token of its own, after a space.
        self.before_end, self.end, *_ = *template.strict.split(turn[found.end :]), ""
        self.takes_several = _calls_in(_turn_with(template, [_CALL, _CALL]), syntax) == [_CALL, _CALL]
        spoken = _turn_with(template, [_CALL], CONTENT)
        _, has_content, gap = spoken.partition(self.sample)[0].partition(CONTENT)
        # Some templates leave out the content of a turn with calls, or put it elsewhere.
        self.shows_content = bool(has_content) and not gap.strip()
        self.after_content = gap if self.shows_content else syntax.separator

    def find(self, text: str, tools: Tools) -> Iterator[Found]:
        return self._syntax.find(text, tools)

    def messages(self, messages: Sequence[Message], tools: Tools) -> list[Message]:
        """Messages with calls and results, as templates take them."""
        shown = _for_template(self._template, messages)
        for message in shown:
            if len(message.get("tool_calls", ())) > 1 and not self.takes_several:
                raise InputError(
                    "a turn has several tool calls, but the model's chat template shows only one in a turn."
                )
            if "tool_calls" in message and not self.shows_content:
                message["content"] = self._template.split(message["content"]).text
        return shown

    def write(self, calls: Sequence[ToolCall], tools: Tools, options: Mapping[str, Any]) -> str:
        """These calls as the template writes them, with the control tokens in their arguments escaped."""
        messages = self.messages([_ASKING, _calling(calls), *_results(calls)], tools)
        turn = self._template.apply(messages, options).partition(QUESTION)[2].partition(_RESULT)[0]
        found = list(self.find(turn, tools))
        if len(found) != len(calls) or any(each.call.fault for each in found):
            raise InputError(f"the model's chat template writes a call of '{calls[0].name}' that cannot be read back.")
        return turn[found[0].start : found[-1].end]

    def stand_in(self, names: Sequence[str]) -> Message:
        """A turn that calls these tools, and has CONTENT in its last call. A result's header may name its call."""
        names = names if self.takes_several else names[:1]
        return _calling([*(ToolCall(name, {}) for name in names[:-1]), ToolCall(names[-1], {"text": CONTENT})])


@functools.lru_cache(maxsize=4)
def own_form_of(template: ChatTemplate) -> OwnForm | None:
    """None if the template leaves out tools, calls or results, or writes calls that cannot be read."""
    turn = _turn_with(template, [_CALL]) if lists_tools(template) else ""
    for syntax in SYNTAXES:
        if _calls_in(turn, syntax) == [_CALL]:
            form = OwnForm(template, syntax, turn)
            return form if form.end and not form.before_end.strip() else None
    return None


def lists_tools(template: ChatTemplate) -> bool:
    return "tools" in template.source and _DESCRIPTION in template.attempt([_ASKING], tools=_SCHEMAS)


def call_end_ids(template: ChatTemplate) -> tuple[int, ...]:
    """The token that ends a turn with calls, if the model has a form of its own."""
    form = own_form_of(template)
    return (template.strict.ids[form.end],) if form else ()


def _turn_with(template: ChatTemplate, calls: Sequence[ToolCall], content: str = "") -> str:
    """What the template writes between a question and the first result. It is empty if a result is left out."""
    messages = _for_template(template, [_ASKING, _calling(calls, content), *_results(calls)])
    text = template.attempt(messages, tools=_SCHEMAS, add_generation_prompt=True).partition(QUESTION)[2]
    # A result that must quote its call's id cannot be written for a call that the model made.
    if text.count(_RESULT) != len(calls) or _call_id(0) in text:
        return ""
    return text.partition(_RESULT)[0]


def _calls_in(turn: str, syntax: Syntax) -> list[ToolCall]:
    return [found.call for found in syntax.find(turn, by_name(_SCHEMAS))]


def _calling(calls: Sequence[ToolCall], content: str = "") -> Message:
    entries = [{"function": {"name": call.name, "arguments": call.arguments}} for call in calls]
    return {"role": "assistant", "content": content, "tool_calls": entries}


def _results(calls: Sequence[ToolCall]) -> list[Message]:
    return [{"role": "tool", "name": call.name, "content": _RESULT} for call in calls]


def _call_id(number: int) -> str:
    # Mistral's templates demand nine letters or digits.
    return f"call{number:05}"


def _for_template(template: ChatTemplate, messages: Sequence[Message]) -> list[Message]:
    """Each call gets an id, and each result the id and the name of its call. Results come in the calls' order."""
    shown: list[Message] = []
    numbers = itertools.count()
    unanswered: list[Message] = []
    for message in messages:
        each: Message = {"role": message["role"], "content": message.get("content") or ""}
        if calls := calls_of(message):
            functions = [{"name": call.name, "arguments": call.arguments} for call in calls]
            entries = [{"id": _call_id(next(numbers)), "type": "function", "function": f} for f in functions]
            each["tool_calls"] = template.strict.escape(entries)
            unanswered = list(each["tool_calls"])
        elif message["role"] == "tool":
            call: Any = unanswered.pop(0) if unanswered else {"id": _call_id(next(numbers)), "function": {"name": ""}}
            each |= {"name": message.get("name") or call["function"]["name"], "tool_call_id": call["id"]}
            each = template.strict.escape(each)
        shown.append(each)
    return shown
