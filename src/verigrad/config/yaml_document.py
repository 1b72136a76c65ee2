"""Parse YAML, and remember the line of every key."""

from typing import Any, NamedTuple

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.events import CollectionEndEvent, CollectionStartEvent
from ruamel.yaml.nodes import MappingNode, Node, SequenceNode

from verigrad.errors import InputError

MAX_DEPTH = 32
# Counted after aliases are expanded, since a few lines of them can stand for billions of values.
MAX_VALUES = 100_000

KeyPath = tuple[str, ...]


class Document(NamedTuple):
    data: Any
    line_of: dict[KeyPath, int]


def parse_yaml(text: str, name: str) -> Document:
    """YAML 1.2, as DVC reads it: `1e-4` is a number, and a key may not appear twice."""
    try:
        _check_depth(text, name)
        line_of = _lines(_yaml().compose(text), name)
        return Document(_yaml().load(text), line_of)
    except MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        cause = str(error.problem or error.context).partition(" with value")[0]
        hint = " Indent with spaces, not tabs." if "'\\t'" in cause else ""
        if "\u00a0" in text:
            line = text.count("\n", 0, text.index("\u00a0")) + 1
            hint += f" Line {line} has a no-break space, which YAML does not read as a space."
        raise InputError(f"{name}:{mark.line + 1}: is not valid YAML: {cause}.{hint}") from error
    except (YAMLError, ValueError, TypeError, LookupError, AssertionError, AttributeError) as error:
        # ruamel.yaml raises plain exceptions for a value that does not fit its tag, such as `!!bool x`.
        cause = str(error).strip().partition("\n")[0] or "a value does not fit its tag"
        raise InputError(f"{name}: is not valid YAML: {cause}.") from error


def _yaml() -> YAML:
    return YAML(typ="safe", pure=True)


def _check_depth(text: str, name: str) -> None:
    depth = 0
    for event in _yaml().parse(text):
        depth += isinstance(event, CollectionStartEvent) - isinstance(event, CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise InputError(f"{name}:{event.start_mark.line + 1}: is nested deeper than {MAX_DEPTH} levels.")


def _lines(root: Node | None, name: str) -> dict[KeyPath, int]:
    line_of: dict[KeyPath, int] = {}
    pending: list[tuple[KeyPath, Node | None]] = [((), root)]
    # The list grows as it is walked, so a mapping's own keys come before those that it merges in.
    for path, node in pending:
        if len(pending) > MAX_VALUES or len(path) > MAX_DEPTH:
            raise InputError(f"{name}: expands to more than {MAX_VALUES:,} values or {MAX_DEPTH} levels.")
        if isinstance(node, SequenceNode):
            pending += [((*path, str(index)), item) for index, item in enumerate(node.value)]
        elif isinstance(node, MappingNode):
            for key, value in node.value:
                if isinstance(key, MappingNode | SequenceNode):
                    raise InputError(f"{name}:{key.start_mark.line + 1}: a key must be a plain word.")
                inner = path if key.value == "<<" else (*path, key.value)
                line_of.setdefault(inner, key.start_mark.line + 1)
                pending.append((inner, value))
    return line_of
