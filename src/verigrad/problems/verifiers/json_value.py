"""Find the one JSON value that a completion gives."""

import contextlib
import json
import math
import re
from typing import Any

from verigrad.problems.verifiers import hedges
from verigrad.problems.verifiers.stated import Statement, final_statements, reply_of

_FENCE = re.compile(r"```(?:json\w?)?\s*", re.IGNORECASE)
# Prose has brackets too, as in "[1]" or "{name}", so these are the starts that can only be data.
_DATA = re.compile(r"""(?:\[\s*){0,9}(?:\{\s*(?:["'}]|\w+\s*:)|\[\s*["'])""")
_ANY_ARRAY = re.compile(r"\[\s*(?:[-\d\[\]]|true|false|null)")


def _refuse(word: str) -> None:
    raise ValueError(f"{word} is not a JSON value")


def _number(text: str) -> float:
    value = float(text)
    if math.isinf(value):
        raise ValueError(f"{text[:20]} is too large")
    return int(value) if value.is_integer() else value


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        raise ValueError("an object has the same key twice")
    return members


# Gives the value of a task's answer, with numbers read as they are in a completion.
read_reference = json.JSONDecoder(parse_constant=_refuse, parse_float=_number).decode
_DECODER = json.JSONDecoder(parse_constant=_refuse, parse_float=_number, object_pairs_hook=_object)


def stated_value(completion: str) -> Any:
    """The value, bare or in a code fence, tags or a sentence. Raises ValueError unless there is exactly one."""
    # Its strings may hold tags or markers.
    with contextlib.suppress(ValueError):
        return _DECODER.decode(completion)
    reply = reply_of(completion)

    def is_answer(statement: Statement) -> bool:
        is_key = '"' in reply[statement.start : statement.end] and statement.kind == "label"
        return not is_key and (statement.text.startswith(("{", "[", "`")) or _is_scalar(statement.text))

    statements = [] if reply.startswith(("{", "[", "```")) else final_statements(reply, is_answer)
    values = [_only_value(statement.text) for statement in statements] or [_only_value(reply)]
    if len({json.dumps(value, sort_keys=True) for value in values}) > 1:
        raise ValueError("several are given")
    return values[0]


def _is_scalar(text: str) -> bool:
    try:
        _scalar(text)
    except ValueError:
        return False
    return True


def _only_value(text: str) -> Any:
    start = _start_of_value(text)
    if not text.startswith(("{", "["), start):
        value, end = _scalar(text[start:])
        if hedges.is_hedged(text[start + end :].replace("```", ""), text[start : start + end].strip('*`"')):
            raise ValueError("a second one follows")
        return value
    value, end = _DECODER.raw_decode(text, start)
    if re.match(r'\s*(?:[}\]]|,\s*")', text[end:]):
        raise ValueError("more JSON follows its end")
    around = text[:start] + " " + text[end:]
    if _DATA.search(around) or (isinstance(value, list) and _ANY_ARRAY.search(around)):
        raise ValueError("there is a second one")
    return value


def _start_of_value(text: str) -> int:
    opening = re.match(r"[*`]*(?=[{\[])", text)
    if opening:
        return opening.end()
    fence = _FENCE.search(text)
    if fence and not text.startswith('"'):
        return fence.end()
    if _is_scalar(text):
        return 0
    # Only the first can be the value. An object inside a broken one is not an answer.
    data = _DATA.search(text) or _ANY_ARRAY.search(text)
    return data.start() if data else 0


def _scalar(text: str) -> tuple[Any, int]:
    """The number, string, true, false or null that is the text's first line or sentence, and where it ends."""
    value, end = _DECODER.raw_decode(text, len(text) - len(text.lstrip("*`")))
    if not re.match(r"[ *`]*(?:$|\r?\n|\.(?:[\s*]|$))", text[end:]):
        raise ValueError("more text follows on the value's line")
    return value, end
