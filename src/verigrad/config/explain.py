"""Turn pydantic's errors into sentences that name the line."""

import reprlib
from collections.abc import Iterator, Sequence
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from verigrad.config.schema import Pipeline
from verigrad.config.values import choice_at
from verigrad.config.yaml_document import KeyPath
from verigrad.util.errors import suggest

_MAX_LISTED = 10


def place_of(path: KeyPath, origins: dict[KeyPath, str]) -> str:
    """Where a key was set, or else the nearest section around it."""
    return next(origins[path[:length]] for length in range(len(path), -1, -1) if path[:length] in origins)


def explain(error: ValidationError, origins: dict[KeyPath, str], root: type[BaseModel]) -> str:
    lines = []
    faults = error.errors()
    # A phase repeats the faults of what it inherits.
    faults = [fault for fault in faults if fault["loc"][0] != "phases"] or faults
    for fault in faults[:_MAX_LISTED]:
        *outer, last = (part for part in fault["loc"] if part != "[key]")
        path, indexed, section, inner = _follow([*outer, str(last) if fault["type"] == "invalid_key" else last], root)
        key = ".".join(path)
        if fault["type"] in ("extra_forbidden", "invalid_key"):
            cause = f"unknown key '{key}'. {_nearest_key(path[-1], section, root)}"
        elif fault["type"] == "missing":
            cause = f"'{'model.name' if key == 'model' else key}' is required."
        elif fault["type"] == "bad_name":
            indexed, cause = (*indexed, "name"), f"{key}.name: {fault['msg']}"
        elif fault["type"] in ("model_type", "model_attributes_type"):
            keys = ", ".join(inner.model_fields if inner else ())
            cause = f"{key}: expected a section with keys ({keys}), not {_shown(fault['input'])}."
        else:
            message = fault["msg"].removeprefix("Value error, ").replace("Input should", "it should").rstrip(".")
            # A URL may hold a key.
            is_hidden = isinstance(fault["input"], dict) or path[-1:] == ("urls",)
            given = "" if is_hidden else f" is {_shown(fault['input'])}"
            hint = " Put quotes around the value." if fault["type"] == "string_type" and fault["input"] else ""
            cause = f"{key}{given}: {message}.{hint}"
        lines.append(f"{place_of(indexed, origins)}: {cause}")
    return "\n".join(lines)


def _shown(value: Any) -> str:
    return "empty" if value is None else reprlib.repr(value)


def _sections_in(annotation: Any) -> list[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return [annotation]
    return [model for inner in get_args(annotation) for model in _sections_in(inner)]


def _section_at(section: type[BaseModel], key: str, parts: Iterator[int | str]) -> type[BaseModel] | None:
    """The class that a key holds. Where a name chooses it, that name is the next of `parts`."""
    if key not in section.model_fields:
        return None
    if choice := choice_at(section, key):
        name = next(parts, None)
        return None if name is None else choice.find(str(name))
    return next(iter(_sections_in(section.model_fields[key].annotation)), None)


def _choices(section: type[BaseModel], key: str) -> dict[str, type[BaseModel]]:
    """The built-in classes that a key may hold, by the name that chooses each."""
    if choice := choice_at(section, key):
        return {name: found for name in choice.names if (found := choice.find(name))}
    return {inner.__name__: inner for inner in _sections_in(section.model_fields[key].annotation)}


def _follow(
    location: Sequence[int | str], root: type[BaseModel]
) -> tuple[KeyPath, KeyPath, type[BaseModel], type[BaseModel] | None]:
    """An error's keys, the same with the indices of lists, the section of the last key, and the one that it holds."""
    keys: KeyPath = ()
    indexed: KeyPath = ()
    section = root
    inner: type[BaseModel] | None = root
    parts = iter(location)
    for part in parts:
        indexed += (str(part),)
        if isinstance(part, str) and inner:
            keys, section = (*keys, part), inner
            inner = _section_at(section, part, parts)
            # The user names the keys of these.
            if keys in (("arms",), ("grid",), ("phases",)) and (name := next(parts, None)) is not None:
                keys = indexed = (*keys, str(name))
            if inner is None:
                break
    return keys, indexed, section, inner


def _nearest_key(key: str, section: Any, root: type[BaseModel]) -> str:
    if not issubclass(root, Pipeline):
        return f"A pipeline's keys go under 'shared' or an arm, or in 'grid'. {suggest(key, section.model_fields)}"
    owners = [name for name, each in _choices(root, "algorithm").items() if key in each.model_fields]
    if owners and issubclass(section, _sections_in(root.model_fields["algorithm"].annotation)[0]):
        own = section.model_fields["name"].default if section.__module__.startswith("verigrad.") else section.__name__
        return f"It is a key of {', '.join(owners)}, and not of {own}."
    if key == "extends":
        return "It belongs directly under a pipeline's name in pipelines.yaml."
    homes = " or ".join(map(repr, homes_of(key, root)))
    usual = suggest(key, [*section.model_fields, *(["extends"] if section is root else [])])
    return root.home_of(key, section) or (f"Did you mean {homes}?" if homes else usual)


def homes_of(key: str, schema: type[BaseModel]) -> list[str]:
    """The places in a pipeline that have a key of this name."""
    homes = []
    for name in schema.model_fields:
        sections = _choices(schema, name).values()
        if any(key in each.model_fields for each in sections):
            homes.append(f"{name}.{key}")
        attacks = [_section_at(each, "robustness", iter(())) for each in sections]
        if any(each and key in each.model_fields for each in attacks):
            homes.append(f"{name}.robustness.{key}")
    return [*homes, key] if key in schema.model_fields else homes
