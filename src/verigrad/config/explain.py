"""Turn pydantic's errors into sentences that name the line."""

import reprlib
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from verigrad.config.schema import Pipeline
from verigrad.config.yaml_document import KeyPath
from verigrad.errors import suggest

_MAX_LISTED = 10


def place_of(path: KeyPath, origins: dict[KeyPath, str]) -> str:
    """Where a key was set, or else the nearest section around it."""
    return next(origins[path[:length]] for length in range(len(path), -1, -1) if path[:length] in origins)


def explain(error: ValidationError, origins: dict[KeyPath, str]) -> str:
    lines = []
    for fault in error.errors()[:_MAX_LISTED]:
        path, section = _follow(fault["loc"])
        key = ".".join(path)
        if fault["type"] in ("extra_forbidden", "invalid_key"):
            cause = f"unknown key '{key}'. {_nearest_key(path[-1], section)}"
        elif fault["type"] == "missing":
            cause = f"'{'model.name' if key == 'model' else key}' is required."
        elif fault["type"] == "union_tag_invalid":
            path, tag = (*path, "name"), fault["ctx"]["tag"]
            cause = f"{key}.name: '{tag}' is unknown. {suggest(tag, _variants(section, key))}"
        elif fault["type"] in ("model_type", "model_attributes_type"):
            cause = (
                f"{key}: expected a section with keys ({', '.join(_keys(section, key))}), not {_shown(fault['input'])}."
            )
        else:
            message = fault["msg"].removeprefix("Value error, ").replace("Input should", "it should").rstrip(".")
            given = "" if isinstance(fault["input"], dict) else f" is {_shown(fault['input'])}"
            hint = " Put quotes around the value." if fault["type"] == "string_type" and fault["input"] else ""
            cause = f"{key}{given}: {message}.{hint}"
        lines.append(f"{place_of(path, origins)}: {cause}")
    return "\n".join(lines)


def _shown(value: Any) -> str:
    return "empty" if value is None else reprlib.repr(value)


def _variants(section: type[BaseModel], key: str) -> dict[str, type[BaseModel]]:
    """The models that a key may hold, by the name that selects each."""
    annotation = section.model_fields[key].annotation if key in section.model_fields else None
    models = [m for m in get_args(annotation) or [annotation] if isinstance(m, type) and issubclass(m, BaseModel)]
    return {model.model_fields["name"].default if len(models) > 1 else "": model for model in models}


def _keys(section: type[BaseModel], key: str) -> list[str]:
    return sorted({name for model in _variants(section, key).values() for name in model.model_fields})


def _follow(location: tuple[int | str, ...]) -> tuple[KeyPath, type[BaseModel]]:
    """The keys of an error's location, without pydantic's tags and indices, and the section of the last."""
    if len(location) == 1:
        return (str(location[0]),), Pipeline
    first, *rest = map(str, location)
    variants = _variants(Pipeline, first)
    section = variants[""] if "" in variants else variants[rest.pop(0)]
    return ((first, rest[0]), section) if rest else ((first,), Pipeline)


def _nearest_key(key: str, section: type[BaseModel]) -> str:
    homes = [f"{name}.{key}" for name in Pipeline.model_fields if key in _keys(Pipeline, name)]
    homes += [key] if key in Pipeline.model_fields else []
    if key == "extends":
        return "It belongs directly under a pipeline's name in pipelines.yaml."
    if homes:
        return f"Did you mean {' or '.join(map(repr, homes))}?"
    return suggest(key, [*section.model_fields, *(["extends"] if section is Pipeline else [])])
