"""What tells one run's settings from another's, in a form that later releases give too."""

from typing import Any

from pydantic import BaseModel

# By key. Stored runs are known without these values, which were the default when they were made.
FORMER_DEFAULTS = {"pass_mark": 1.0}


def beyond_defaults(value: Any, dumped: Any, default: Any = None) -> Any:
    """`dumped` is all or part of `value` as JSON. Its defaults are left out, so a new key changes no stored hash.

    pydantic's `exclude_defaults` would also drop the name that says which algorithm a section is.
    """
    if isinstance(value, list):
        return [beyond_defaults(*pair) for pair in zip(value, dumped, strict=True)]
    if isinstance(value, dict):
        return {name: beyond_defaults(value[name], part) for name, part in dumped.items()}
    if not isinstance(value, BaseModel):
        return dumped
    is_alike, kept = type(default) is type(value), {}
    for name, part in dumped.items():
        own = getattr(value, name)
        usual = getattr(default, name) if is_alike else type(value).model_fields[name].default
        if own not in (usual, FORMER_DEFAULTS.get(name, usual)) or (name == "name" and not is_alike):
            kept[name] = beyond_defaults(own, part, usual)
            # A section that differs only in keys which `dumped` leaves out.
            if kept[name] == {} and isinstance(own, BaseModel) and type(own) is type(usual):
                del kept[name]
    return kept


def flatten(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def differences(stored: dict[str, Any], wanted: dict[str, Any]) -> str:
    old, new = flatten(stored), flatten(wanted)
    return "; ".join([f"{key} was {old.get(key)}, is {new[key]}" for key in new if old.get(key) != new[key]][:5])
