"""Turn pydantic's errors into sentences that name the line."""

import reprlib
from collections.abc import Sequence
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from verigrad.config.robustness import Robustness
from verigrad.config.schema import Comparison
from verigrad.config.tasks import PhaseTasks, Tasks
from verigrad.config.yaml_document import KeyPath
from verigrad.control.settings import ControlPipeline
from verigrad.text.settings import Phase, TextPipeline
from verigrad.util.errors import suggest

_MAX_LISTED = 10


def place_of(path: KeyPath, origins: dict[KeyPath, str]) -> str:
    """Where a key was set, or else the nearest section around it."""
    return next(origins[path[:length]] for length in range(len(path), -1, -1) if path[:length] in origins)


def explain(error: ValidationError, origins: dict[KeyPath, str], root: type[BaseModel] = TextPipeline) -> str:
    lines = []
    faults = error.errors()
    # A phase repeats the faults of what it inherits.
    faults = [fault for fault in faults if fault["loc"][0] != "phases"] or faults
    for fault in faults[:_MAX_LISTED]:
        *outer, last = (part for part in fault["loc"] if part != "[key]")
        path, indexed, section = _follow([*outer, str(last) if fault["type"] == "invalid_key" else last], root)
        key = ".".join(path)
        if fault["type"] in ("extra_forbidden", "invalid_key"):
            cause = f"unknown key '{key}'. {_nearest_key(path[-1], section, root)}"
        elif fault["type"] == "missing":
            cause = f"'{'model.name' if key == 'model' else key}' is required."
        elif fault["type"] == "union_tag_invalid":
            indexed, tag = (*indexed, "name"), fault["ctx"]["tag"]
            cause = f"{key}.name: '{tag}' is unknown. {suggest(tag, _variants(section, path[-1]))}"
            if root is TextPipeline and tag.replace("_", "-") == "sa-ppo":
                cause = f"{key}.name: sa-ppo needs an environment. For a language model, set algorithm.robustness."
        elif fault["type"] in ("model_type", "model_attributes_type"):
            keys = ", ".join(Phase.model_fields if path[0] == "phases" and len(path) < 3 else _keys(section, path[-1]))
            cause = f"{key}: expected a section with keys ({keys}), not {_shown(fault['input'])}."
        else:
            message = fault["msg"].removeprefix("Value error, ").replace("Input should", "it should").rstrip(".")
            # A URL may hold a key.
            given = (
                "" if isinstance(fault["input"], dict) or path[-1:] == ("urls",) else f" is {_shown(fault['input'])}"
            )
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


def _variants(section: type[BaseModel], key: str) -> dict[str, type[BaseModel]]:
    """The models that a key may hold, by the name that selects each."""
    models = _sections_in(section.model_fields[key].annotation) if key in section.model_fields else []
    return {model.model_fields["name"].default if len(models) > 1 else "": model for model in models}


def _keys(section: type[BaseModel], key: str) -> list[str]:
    return sorted({name for model in _variants(section, key).values() for name in model.model_fields})


def _follow(location: Sequence[int | str], root: type[BaseModel]) -> tuple[KeyPath, KeyPath, type[BaseModel]]:
    """An error's keys without pydantic's tags, the same with the indices of lists, and the section of the last key."""
    keys: KeyPath = ()
    indexed: KeyPath = ()
    section = root
    inner: Any = root
    parts = iter(location)
    for part in parts:
        indexed += (str(part),)
        if isinstance(part, str):
            keys, section, variants = (*keys, part), inner, _variants(inner, part)
            if keys == ("arms",) and (name := next(parts, None)) is not None:
                return (*keys, str(name)), (*keys, str(name)), section
            if not (inner := variants.get("") or variants.get(str(next(parts, None)))):
                break
            if keys == ("phases",) and (name := next(parts, None)) is not None:
                keys = indexed = (*keys, str(name))
    return keys, indexed, section


def _nearest_key(key: str, section: type[BaseModel], root: type[BaseModel]) -> str:
    kind: type[BaseModel] = ControlPipeline if root is ControlPipeline else TextPipeline
    algorithms = _variants(kind, "algorithm")
    owners = [name for name, rule in algorithms.items() if key in rule.model_fields]
    if owners and section in algorithms.values():
        return f"It is a key of {', '.join(owners)}, and not of {section.model_fields['name'].default}."
    if section in (Phase, PhaseTasks) and key in (*TextPipeline.model_fields, *Tasks.model_fields):
        return f"It holds for the whole pipeline. Here a phase may set {', '.join(section.model_fields)}."
    if section is Comparison:
        return f"A pipeline's keys go under 'shared' or an arm. {suggest(key, section.model_fields)}"
    homes = _homes(key, kind)
    if key == "extends":
        return "It belongs directly under a pipeline's name in pipelines.yaml."
    if homes:
        return f"Did you mean {' or '.join(map(repr, homes))}?"
    if kind is ControlPipeline and _homes(key, TextPipeline):
        return "It is for a language model, and this pipeline has an environment."
    return suggest(key, [*section.model_fields, *(["extends"] if section is kind else [])])


def _homes(key: str, kind: type[BaseModel]) -> list[str]:
    homes = [f"{name}.{key}" for name in kind.model_fields if key in _keys(kind, name)]
    homes += [f"algorithm.robustness.{key}"] if key in Robustness.model_fields else []
    return [*homes, key] if key in kind.model_fields else homes
