"""Lay one set of a pipeline's values over another, as `extends`, `--set`, phases and arms do."""

from typing import Any

from verigrad.config.algorithms import inherited_by

# Two ways to list a pipeline's tasks, of which the later one holds.
_REPLACED_BY = {"families": "sources", "sources": "families"}


def merge(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Sections merge key by key. Anything else, a list included, is replaced."""
    merged = {key: value for key, value in base.items() if not changes.get(_REPLACED_BY.get(key, ""))}
    for key, value in changes.items():
        if not isinstance(inherited := base.get(key), dict):
            merged[key] = value
        elif isinstance(value, dict):
            merged[key] = merge(inherited_by(value.get("name"), inherited) if key == "algorithm" else inherited, value)
        # A section whose keys are all commented out changes nothing. This one is null when it is off.
        elif value is not None or key == "robustness":
            merged[key] = value
    return merged
