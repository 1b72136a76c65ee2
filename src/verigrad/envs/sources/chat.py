"""Read conversations, as chat templates, ShareGPT and Alpaca's histories write them."""

import re
from typing import Any

from verigrad.problems.verifiers.cells import RowError, as_text, from_cell, plain_name

Messages = list[dict[str, str]]

BROKEN_CHAT = re.compile(r"""\[\{['"](?:role|content|from|value)['"]:""")
_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant", "model": "assistant"}
# A reply that stops at an opening tag or a colon was written to be continued.
_UNFINISHED = re.compile(r"(?:<\w+>|:)$")
_CLOSING_TAG = re.compile(r"</\w+>")
_LONGEST_PREFILL = 200


def as_messages(value: Any) -> Messages | None:
    """Each turn with a role and its text, or None if the cell holds no conversation."""
    turns = from_cell(value)
    if not (turns and isinstance(turns, list)):
        return None
    if not all(isinstance(turn, dict) and ("role" in turn or "from" in turn) for turn in turns):
        return None
    return [_message(turn) for turn in turns]


def _message(turn: dict[str, Any]) -> dict[str, str]:
    role = as_text(turn.get("role", turn.get("from"))).lower()
    content = turn.get("content", turn.get("value", turn.get("text")))
    parts = content if isinstance(content, list) else [{"type": "text", "text": content}]
    if not all(isinstance(part, dict) and part.get("type") == "text" for part in parts):
        raise RowError("a message holds something other than text.")
    return {"role": _ROLES.get(role, role), "content": "\n".join(as_text(part.get("text")) for part in parts)}


def earlier_turns(history: Any) -> Messages:
    """The messages of a history, which may also be pairs of a question and its reply."""
    pairs = from_cell(history)
    if not pairs:
        return []
    if messages := as_messages(pairs):
        return messages
    if not (isinstance(pairs, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in pairs)):
        return [{"role": "user", "content": as_text(history)}]
    roles = ("user", "assistant")
    return [{"role": role, "content": as_text(text)} for pair in pairs for role, text in zip(roles, pair, strict=True)]


def is_prefill(reply: str, answer: str, *, column: str) -> bool:
    """Whether a conversation's closing reply is a start for the model to continue, and not a solution.

    It more likely is if its `column` is named as a prompt, and not as a whole conversation.
    """
    if _UNFINISHED.search(reply):
        return True
    if not answer or reply == answer:
        return False
    if not plain_name(column).startswith(("message", "conversation")):
        before, found, after = reply.casefold().rpartition(answer.casefold())
        ends_in_answer = found and not before[-1:].isalnum() and not re.search(r"\w", _CLOSING_TAG.sub("", after))
        return not ends_in_answer
    is_cut_short = len(reply) <= _LONGEST_PREFILL and (reply[-1:].isalpha() or reply.endswith(("{", "(", "=")))
    return is_cut_short and " " in reply and answer.casefold() not in reply.casefold()
