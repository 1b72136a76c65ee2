"""Lay one set of a pipeline's values over another, as `extends`, `--set`, phases and arms do."""

from typing import Any

from verigrad.config.schema import Pipeline
from verigrad.config.yaml_document import KeyPath

# Two ways to list a pipeline's tasks, of which the later one holds.
_REPLACED_BY = {"families": "sources", "sources": "families"}
# Without brackets, a list of one entry looks like a section.
_LISTS = {("tasks", "sources"), ("tasks", "sources", "verifiers"), ("reward", "verifiers"), ("benchmarks", "sets")}
# The user names their keys, so there may be none.
_MAY_BE_EMPTIED = {("phases",), ("environment", "options")}


def merge(
    base: dict[str, Any],
    changes: dict[str, Any],
    schema: type[Pipeline] = Pipeline,
    through: KeyPath = (),
    at: KeyPath = (),
) -> dict[str, Any]:
    """Sections merge key by key. Anything else, a list included, is replaced, unless `--set` reaches `through` it."""
    merged = {key: value for key, value in base.items() if not changes.get(_REPLACED_BY.get(key, ""))}
    for key, value in changes.items():
        inherited, path = base.get(key), (*at, key)
        if path in _MAY_BE_EMPTIED and value in (None, {}):
            merged[key] = {}
        elif not isinstance(inherited, dict) or (path in _LISTS and through[: len(path)] != path):
            merged[key] = value
        elif isinstance(value, dict):
            kept = schema.inherited_by(value.get("name"), inherited) if key == "algorithm" else inherited
            merged[key] = merge(kept, value, schema, through, path)
        # Null or false turns this one off, and true keeps it on. Any other is null if its keys are commented out.
        elif value is not (True if key == "robustness" else None):
            merged[key] = value
    return merged
