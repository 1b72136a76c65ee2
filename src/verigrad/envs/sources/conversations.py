"""Read a cell that holds a conversation, with any tool calls and their results, into messages of one form."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from verigrad.envs.formats.arrow_rows import without_nulls
from verigrad.problems.verifiers.cells import RowError, as_text, from_cell, structure_in
from verigrad.types import Message

Messages = list[Message]
# Messages as a file has them.
Turns = list[dict[str, Any]]

_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant", "model": "assistant"}
# In a conversation with calls. OpenAI's older form has "function", and LLaMA-Factory's ShareGPT has the last two.
_ROLES_WITH_CALLS = _ROLES | {
    "developer": "system",
    "function": "tool",
    "ipython": "tool",
    "observation": "tool",
    "function_call": "assistant",
}


def as_messages(value: Any) -> Messages | None:
    """Each turn with its role, its text and any calls, or None if the cell holds no conversation."""
    turns = turns_in(value)
    return turns and read_messages(turns)


def turns_in(value: Any) -> Turns | None:
    """A cell's messages as they are written, or None if it holds no conversation."""
    turns = _with_numbers(value) if isinstance(value, str) and _names_calls(value) else from_cell(value)
    if not (turns and isinstance(turns, list)):
        return None
    # The `Json` feature of the datasets library stores each message as text.
    if all(isinstance(turn, str) for turn in turns) and any(map(_names_calls, turns)):
        turns = list(map(_with_numbers, turns))
    return turns if all(isinstance(turn, dict) and ("role" in turn or "from" in turn) for turn in turns) else None


def _names_calls(text: str) -> bool:
    return "tool_calls" in text or "function_call" in text


def _with_numbers(value: Any) -> Any:
    """Like `structure_in`, which keeps a decimal number as its text. A tool's argument has to stay a number."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return structure_in(value)


def has_calls(turns: Turns) -> bool:
    return any(map(_written_calls, turns))


def is_transcript(value: Any, *, needs_calls: bool) -> bool:
    """Whether a cell holds a conversation with calls, or else one that starts with the assistant's message."""
    turns = turns_in(value)
    if turns:
        return has_calls(turns) or (not needs_calls and role_of(turns[0]) == "assistant")
    # One that was cut short, as a spreadsheet cuts a long cell, is an error and no other kind of text.
    return not needs_calls and isinstance(value, str) and value.startswith("[{") and _names_calls(value)


def role_of(turn: dict[str, Any]) -> str:
    role = _written_role(turn)
    return _ROLES_WITH_CALLS.get(role, role)


def _written_role(turn: dict[str, Any]) -> str:
    return as_text(turn.get("role", turn.get("from"))).lower()


def _written_content(turn: dict[str, Any]) -> Any:
    return turn.get("content", turn.get("value", turn.get("text")))


def _written_calls(turn: dict[str, Any]) -> Any:
    if _written_role(turn) == "function_call":
        return _written_content(turn)
    return _with_numbers(turn.get("tool_calls")) or _older_call(turn)


def _older_call(turn: dict[str, Any]) -> Any:
    call = turn.get("function_call")
    return call if without_nulls(call) else None


def _text_of(turn: dict[str, Any]) -> str:
    content = _written_content(turn)
    parts = content if isinstance(content, list) else [{"type": "text", "text": content}]
    if all(isinstance(part, dict) and part.get("type") == "text" for part in parts):
        return "\n".join(as_text(part.get("text")) for part in parts)
    # A tool may return a list.
    is_media = any(isinstance(part, dict) and str(part.get("type")).startswith(("image", "audio")) for part in parts)
    if role_of(turn) == "tool" and not is_media:
        return as_text(content)
    raise RowError("a message holds something other than text.")


def read_messages(turns: Turns) -> Messages:
    """Give each message the form of `Episode.transcript`. Results follow their calls, in the order of the calls."""
    if not has_calls(turns):
        return [{"role": _ROLES.get(role := _written_role(turn), role), "content": _text_of(turn)} for turn in turns]
    # The datasets library gives every message the keys of all, and every call the arguments of all.
    is_padded = any("tool_calls" in turn and role_of(turn) != "assistant" for turn in turns)
    messages: Messages = []
    pending = _Pending()
    for number, turn in enumerate(turns, start=1):
        role = role_of(turn)
        try:
            calls = _calls_of(turn, is_padded=is_padded)
            if role == "tool":
                pending.add_result(turn)
                continue
            content = "" if _written_role(turn) == "function_call" else _text_of(turn)
            # Some files put a turn's text and each of its calls in a message of its own.
            if calls and messages and messages[-1]["role"] == "assistant" and not pending.results:
                messages[-1]["content"] = "\n".join(filter(None, (messages[-1]["content"], content)))
            else:
                messages += [*pending.close(), {"role": role, "content": content}]
        except RowError as error:
            raise RowError(f"message {number}: {error}") from error
        if calls:
            messages[-1].setdefault("tool_calls", []).extend(call for _, call in calls)
            pending.calls += [(identity, call["function"]["name"]) for identity, call in calls]
    # A conversation may end in calls that were never answered.
    return messages + (pending.close() if pending.results else [])


def _calls_of(turn: dict[str, Any], *, is_padded: bool) -> list[tuple[str, Message]]:
    """Each of a message's calls, after its id or else empty text."""
    written = _with_numbers(_written_calls(turn))
    if not written:
        return []
    if role_of(turn) != "assistant":
        raise RowError(f"only the assistant can call a tool, and this message has the role '{_written_role(turn)}'.")
    calls = []
    for call in written if isinstance(written, list) else [written]:
        function = (call.get("function") or call) if isinstance(call, dict) else None
        if not (isinstance(function, dict) and isinstance(function.get("name"), str) and function["name"].strip()):
            raise RowError(f"a call should have a function's name and arguments, not {call!r:.60}.")
        name = function["name"].strip()
        arguments = _arguments(name, function.get("arguments", function.get("parameters")), is_padded=is_padded)
        calls.append(
            (as_text(call.get("id")), {"type": "function", "function": {"name": name, "arguments": arguments}})
        )
    return calls


def _arguments(name: str, written: Any, *, is_padded: bool) -> dict[str, Any]:
    try:
        if isinstance(written, str):
            arguments = json.loads(written) if written.strip() else None
        else:
            arguments = without_nulls(written) if is_padded else written
        # This leaves plain JSON, which a table can store: no date, no NaN and no half of a character.
        arguments = json.loads(json.dumps(arguments, default=str, allow_nan=False, ensure_ascii=False).encode())
    except (ValueError, TypeError, RecursionError) as error:
        raise RowError(f"the arguments of '{name}' are not valid JSON: {written!r:.60}.") from error
    if not isinstance(arguments, dict | None):
        raise RowError(f"the arguments of '{name}' should be a JSON object, not {written!r:.60}.")
    return arguments or {}


class _Pending:
    """The calls of the assistant's last message, and their results so far."""

    def __init__(self) -> None:
        # Each call's id and name.
        self.calls: list[tuple[str, str]] = []
        # By the place of their call.
        self.results: dict[int, Message] = {}

    def add_result(self, turn: dict[str, Any]) -> None:
        """Find its call by the id, or else by the name, or else take the next one."""
        identity, name = as_text(turn.get("tool_call_id")), as_text(turn.get("name"))
        places = [place for place in range(len(self.calls)) if place not in self.results]
        if not places:
            raise RowError("a tool's result has no call before it that is still unanswered.")
        if identity and any(known for known, _ in self.calls):
            places, cause = [place for place in places if self.calls[place][0] == identity], f"the id '{identity}'"
        elif name:
            places, cause = [place for place in places if self.calls[place][1] == name], f"the name '{name}'"
        if not places:
            raise RowError(f"a tool's result has {cause}, and no unanswered call before it has.")
        self.results[places[0]] = {
            "role": "tool",
            "name": self.calls[places[0]][1],
            "content": _text_of(turn),
            "is_error": turn.get("is_error") is True,
        }

    def close(self) -> Messages:
        """Hand over the results, once every call has one."""
        for place, (_, name) in enumerate(self.calls):
            if place not in self.results:
                raise RowError(f"the call to '{name}' has no result, though the conversation goes on.")
        results = [self.results[place] for place in range(len(self.calls))]
        self.calls, self.results = [], {}
        return results


def as_transcript(messages: Sequence[Message]) -> Messages:
    """Check that the messages after a question are an episode, in which the assistant and the others take turns."""
    transcript: Messages = []
    before = "user"
    for message in messages:
        role = message["role"]
        if role not in ("assistant", "tool", "user"):
            raise RowError(f"after the question, a message has the role '{role}', and not assistant, tool or user.")
        if role == before != "tool":
            raise RowError(f"from the question on, two messages in a row have the role '{role}'. Join them.")
        if role == "tool" and "name" not in message:
            raise RowError("a tool's result has no call before it. Give the assistant's calls in `tool_calls`.")
        transcript.append(message | {"reward": 0.0} if role == "user" else message)
        before = role
    return transcript


def listed_tools(cell: Any) -> list[dict[str, Any]]:
    """The schemas in a `tools` cell, without the nulls that a table gives each for the parameters of the others."""
    tools = _with_numbers(cell) or []
    tools = [without_nulls(_with_numbers(tool)) for tool in (tools if isinstance(tools, list) else [tools])]
    for tool in tools:
        function = tool.get("function", tool) if isinstance(tool, dict) else None
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            raise RowError(f"each of the row's tools should be a JSON schema with a name, not {tool!r:.60}.")
        if parameters := _with_numbers(function.get("parameters")):
            function["parameters"] = parameters
        properties = parameters.get("properties", {}) if isinstance(parameters, dict) else parameters or {}
        if not (isinstance(properties, dict) and all(isinstance(each, dict) for each in properties.values())):
            raise RowError(f"the parameters of the tool '{function['name']}' are not a JSON schema of an object.")
    return tools


def final_reply(transcript: Sequence[Message]) -> str:
    """What the assistant said last. A turn with a call is no reply."""
    last = next(message for message in reversed(transcript) if message["role"] == "assistant")
    return "" if "tool_calls" in last else str(last["content"])
