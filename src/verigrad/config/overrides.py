"""Lay values over a pipeline's, as `extends`, `--set`, phases and arms do, and validate the result."""

import json
import logging
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from pydantic import ValidationError

from verigrad.config.explain import explain, place_of
from verigrad.config.schema import Pipeline
from verigrad.config.values import Section, as_stored, choice_at
from verigrad.config.yaml_document import KeyPath, parse_yaml
from verigrad.util.errors import InputError, suggest

logger = logging.getLogger(__name__)

# Two ways to list a pipeline's tasks, of which the later one holds.
_REPLACED_BY = {"families": "sources", "sources": "families"}
# Without brackets, a list of one entry looks like a section.
_LISTS = {("tasks", "sources"), ("tasks", "sources", "verifiers"), ("reward", "verifiers"), ("benchmarks", "sets")}
# A section may be written as the value of its main key alone.
_MAIN_KEYS = {"model": "name", "tasks": "sources"}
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
        if not at and key in _MAIN_KEYS and isinstance(value, str | list):
            value = {_MAIN_KEYS[key]: value}
        if path in _MAY_BE_EMPTIED and value in (None, {}):
            merged[key] = {}
        elif not isinstance(inherited, dict) or (path in _LISTS and through[: len(path)] != path):
            merged[key] = value
        elif isinstance(value, dict):
            choice = choice_at(schema, key)
            kept = choice.inherited_by(value.get("name"), inherited) if choice else inherited
            merged[key] = merge(kept, value, schema, through, path)
        # Null or false turns this one off, and true keeps it on. Any other is null if its keys are commented out.
        elif value is not (True if key == "robustness" else None):
            merged[key] = value
    return merged


Origins = dict[KeyPath, str]
_Config = TypeVar("_Config", bound=Pipeline)


def as_overrides(given: Mapping[str, Any] | Sequence[str] | None) -> list[str]:
    """Python callers and Prefect's parameters may give `{"seed": 1}` for `["seed=1"]`."""
    if isinstance(given, Mapping):
        return [f"{key}={json.dumps(value, default=_plain, ensure_ascii=False)}" for key, value in given.items()]
    return [given] if isinstance(given, str) else list(given or [])


def _plain(value: Any) -> Any:
    """Such as NumPy's numbers, and paths."""
    return value.tolist() if hasattr(value, "tolist") else str(value)


def with_overrides(config: _Config, place: str, overrides: Sequence[str]) -> _Config:
    """Change a run's settings in order to score it again."""
    with as_stored():
        values, origins = apply_overrides(type(config), config.model_dump(mode="json"), {(): place}, overrides)
        return validate(type(config), values, origins)


def apply_overrides(
    schema: type[Pipeline], values: dict[str, Any], origins: Origins, overrides: Sequence[str]
) -> tuple[dict[str, Any], Origins]:
    for override in overrides:
        path, nested = parse_override(override)
        place = f"--set {override}"
        phases = values["phases"] if isinstance(values.get("phases"), dict) else {}
        if phases and path[0] == "phases" and len(path) > 2 and path[1] not in phases:
            raise InputError(f"{place}: there is no phase '{path[1]}'. {suggest(path[1], map(str, phases))}")
        all_state_rounds = phases and all(isinstance(phase, dict) and "rounds" in phase for phase in phases.values())
        if path == ("rounds",) and all_state_rounds:
            raise InputError(f"{place}: every phase states its own rounds. Set phases.NAME.rounds.")
        values = merge(values, nested, schema, through=path[:-1])
        outer = {path[:length]: place for length in range(1, len(path))}
        untouched = {keys: origin for keys, origin in origins.items() if keys[: len(path)] != path}
        origins = outer | untouched | {path: place}
    return values, origins


def validate(schema: type[_Config], values: dict[str, Any], origins: Origins) -> _Config:
    # A section whose keys are all commented out reads as null.
    sections = {key for key, field in schema.model_fields.items() if isinstance(field.default, Section | dict)}
    stated = {key: value for key, value in values.items() if not (value is None and key in sections)}
    try:
        pipeline = schema.model_validate(stated)
    except ValidationError as error:
        raise InputError(explain(error, origins, schema)) from error
    if conflicts := pipeline.conflicts():
        path, cause = next(iter(conflicts.items()))
        raise InputError(f"{place_of(path, origins)}: {'.'.join(path)}: {cause}.")
    for path, (cause, taken) in pipeline.overruled(values).items():
        place = place_of(path, origins)
        fault = f"{place}: {'.'.join(path)}: {cause}"
        # In a file, the value may be left from another algorithm, when only the name was edited.
        if place.startswith("--set"):
            raise InputError(f"{fault}. Give another value.")
        logger.warning("%s, so it takes %s.", fault, taken)
    return pipeline


def parse_override(override: str) -> tuple[KeyPath, dict[str, Any]]:
    key, equals, text = override.partition("=")
    path = tuple(key.strip().split("."))
    if not equals or not all(path):
        raise InputError(f"--set {override}: expected key=value, such as training.learning_rate=1e-4.")
    nested = parse_yaml(text, f"--set {override}").data
    for part in reversed(path):
        nested = {part: nested}
    return path, nested
