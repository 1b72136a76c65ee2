"""Parse YAML, and remember the line of every key."""

from typing import Any, NamedTuple

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.events import CollectionEndEvent, CollectionStartEvent, NodeEvent
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from verigrad.util.errors import InputError

MAX_DEPTH = 32
# Counted after aliases are expanded, since a few lines of them can stand for billions of values.
MAX_VALUES = 100_000
MAX_CHARACTERS = 2**22

KeyPath = tuple[str, ...]


class Document(NamedTuple):
    data: Any
    line_of: dict[KeyPath, int]


def parse_yaml(text: str, name: str) -> Document:
    """YAML 1.2, as DVC reads it: `1e-4` is a number, and a key may not appear twice."""
    if name.startswith("--") and len(name) > 200:
        # An option is named by its whole text.
        name = f"{name[:60]}..."
    try:
        _check_size(text, name)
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


def _check_size(text: str, name: str) -> None:
    """Refuse what is too deep or too long as it is written, before any of it is built."""
    depth = nodes = 0
    for event in _yaml().parse(text):
        nodes += isinstance(event, NodeEvent)
        # Each value may have a key.
        if nodes > 2 * MAX_VALUES:
            raise InputError(f"{name}:{event.start_mark.line + 1}: holds more than {MAX_VALUES:,} values.")
        depth += isinstance(event, CollectionStartEvent) - isinstance(event, CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise InputError(f"{name}:{event.start_mark.line + 1}: is nested deeper than {MAX_DEPTH} levels.")


def _lines(root: Node | None, name: str) -> dict[KeyPath, int]:
    line_of: dict[KeyPath, int] = {}
    pending: list[tuple[KeyPath, Node | None]] = [((), root)]
    characters = 0
    # The list grows as it is walked, so a mapping's own keys come before those that it merges in.
    for path, node in pending:
        if len(pending) > MAX_VALUES or len(path) > MAX_DEPTH:
            raise InputError(f"{name}: expands to more than {MAX_VALUES:,} values or {MAX_DEPTH} levels.")
        characters += len(path[-1]) if path else 0
        characters += len(node.value) if isinstance(node, ScalarNode) else 0
        if characters > MAX_CHARACTERS:
            line = next((line_of[path[:end]] for end in range(len(path), 0, -1) if path[:end] in line_of), 1)
            raise InputError(f"{name}:{line}: its aliases expand to more than {MAX_CHARACTERS >> 20} MiB of text.")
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
