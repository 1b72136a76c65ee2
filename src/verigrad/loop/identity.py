"""Compare two runs' settings key by key, and let a pipeline keep the defaults that its run began with."""

from collections.abc import Collection
from contextlib import suppress
from typing import Any

from pydantic import ValidationError

from verigrad.algorithms.registry import StoredAlgorithm
from verigrad.config.values import Section


def flatten(values: dict[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Give each value under its dotted key. The sections in a list go by their index, and an empty one is a value."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        is_entries = isinstance(value, list) and all(isinstance(entry, dict) for entry in value)
        if value and (is_entries or isinstance(value, dict)):
            flat |= flatten(dict(enumerate(value)) if is_entries else value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def differences(stored: dict[str, Any], wanted: dict[str, Any]) -> str:
    """Name the first few keys of `wanted` whose stored value is another."""
    old, new = flatten(stored), flatten(wanted)
    changed = [key for key in new if old.get(key) != new[key] and (key in old or new[key] not in ({}, []))]
    return "; ".join(f"{key} was {old.get(key)}, is {new[key]}" for key in changed[:5])


def stated_keys(config: Section) -> list[str]:
    """The dotted keys that were given a value, by the pipeline or by pinning. The others hold defaults."""
    return sorted(flatten(config.model_dump(mode="json", exclude_unset=True)))


def with_old_defaults(value: Any, old: Any, stated: Collection[str], prefix: str = "") -> Any:
    """Return the settings `value`, with the value from `old` at every key that is not `stated`."""

    def merged(key: object, own: Any, earlier: Any) -> Any:
        return with_old_defaults(own, earlier, stated, f"{prefix}{key}.")

    if isinstance(old, StoredAlgorithm) and old.name == value.name:
        # If its file has changed so far that this fails, it is another run anyway.
        with suppress(ValidationError):
            old = type(value).model_validate(old.model_dump())
    if isinstance(value, Section) and type(value) is type(old):
        fields = type(value).model_fields
        kept = value.model_copy(update={key: merged(key, getattr(value, key), getattr(old, key)) for key in fields})
        # `model_copy` counts every update as stated.
        kept.model_fields_set.intersection_update(value.model_fields_set)
        return kept
    if not any(f"{key}.".startswith(prefix) for key in stated):
        return old
    if isinstance(value, list) and isinstance(old, list) and len(value) == len(old):
        return [merged(i, own, old[i]) if isinstance(own, Section) else own for i, own in enumerate(value)]
    if isinstance(value, dict) and isinstance(old, dict):
        return {
            key: merged(key, own, old[key]) if isinstance(own, Section) and key in old else own
            for key, own in value.items()
        }
    return value
