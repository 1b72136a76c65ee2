"""The `options` of a user's function or environment, and the keys in them, which are used and never stored."""

import contextlib
import functools
import hashlib
import json
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any, Self

from pydantic import JsonValue, ValidationError, field_serializer, model_validator

from verigrad.config.pipelines_file import PipelinesFile
from verigrad.config.schema import Pipeline
from verigrad.config.values import Section, Text
from verigrad.config.yaml_document import parse_yaml
from verigrad.util.errors import InputError
from verigrad.util.paths import find_root
from verigrad.util.redaction import REDACTED, SURELY, hide, may_name_secret, remember_variable, variable_in

# How the name of an option's hash starts, among those of a plan's files.
OPTION_PIN = "the option "


class FunctionEntry(Section):
    """A section that names a verifier or an environment, with the options that it is called with."""

    name: Text
    options: dict[str, JsonValue] = {}

    @property
    def is_built_in(self) -> bool:
        """Whether it is verigrad's own and calls no server, so that nothing in its options is a key."""
        return False

    @field_serializer("options", when_used="json")
    def _without_keys(self, options: dict[str, JsonValue]) -> dict[str, JsonValue]:
        """Whatever is stored is dumped as JSON, so that form has no key."""
        return options if self.is_built_in else dict(hide(options))

    @model_validator(mode="after")
    def _names_variables(self) -> Self:
        """Refuse `{env: ...}` with a value that is no variable's name, since that may be the key itself."""
        if self.is_built_in:
            return self
        for place, value in leaves(self.options):
            variable = variable_in(value)
            if variable is None or not may_name_secret(place.rpartition(".")[2]):
                continue
            if not re.fullmatch(r"[A-Za-z_]\w*", variable) or hide(variable) != variable:
                raise ValueError(f"{place}: env takes the name of an environment variable, such as JUDGE_KEY")
        # So that no message can quote its keys from now on.
        hide(self.options)
        return self


def sections_in(value: object, *path: str) -> Iterator[tuple[str, Section | dict[str, Any]]]:
    """Every section and mapping at any depth of some settings, validated or not, with its dotted key."""
    if isinstance(value, Section | dict):
        yield ".".join(path), value
        for key, inner in dict(value).items():
            yield from sections_in(inner, *path, str(key))
    elif isinstance(value, list):
        for inner in value:
            yield from sections_in(inner, *path)


def functions_in(config: Section) -> Iterator[tuple[str, FunctionEntry]]:
    """The verifiers and environments that may be given a key, each with its dotted key."""
    for key, entry in sections_in(config):
        if isinstance(entry, FunctionEntry) and not entry.is_built_in:
            yield key, entry


def leaves(value: Any, place: str = "") -> Iterator[tuple[str, Any]]:
    """Each plain value or `{env: NAME}` in some options, with its place, such as `headers.Authorization`."""
    if isinstance(value, list):
        for part in value:
            yield from leaves(part, place)
    elif isinstance(value, dict) and not (place and variable_in(value)):
        for key, part in value.items():
            yield from leaves(part, f"{place}.{key}" if place else key)
    else:
        yield place, value


def without_key_variables(value: Any, name: str = "") -> Any:
    """Dumped settings in which a key looks the same whether it was written out or a variable holds it."""
    if variable_in(value) and may_name_secret(name):
        return REDACTED
    if isinstance(value, dict):
        return {key: without_key_variables(part, key) for key, part in value.items()}
    return [without_key_variables(part, name) for part in value] if isinstance(value, list) else value


# Overrides that hold a key, by what Prefect is given in their place.
_withheld: dict[str, str] = {}


def options_of(entry: FunctionEntry) -> dict[str, Any]:
    """What a function or environment is called with: its options, with every variable and key filled in."""
    if entry.is_built_in:
        return entry.options

    def read(value: Any, name: str) -> Any:
        if variable := variable_in(value):
            if not os.environ.get(variable):
                cause = f"its option {name} is read from the environment variable {variable}, which is not set."
                raise InputError(f"{entry.name}: {cause}")
            remember_variable(name, variable)
            return os.environ[variable]
        if isinstance(value, dict):
            return {key: read(part, key) for key, part in value.items()}
        return [read(part, name) for part in value] if isinstance(value, list) else value

    lacking = [place for place, value in leaves(entry.options) if isinstance(value, str) and REDACTED in value]
    options = _from_workspace(entry, lacking[0]) if lacking else entry.options
    return {name: read(value, name) for name, value in options.items()}


def pin_options(config: Section) -> dict[str, str]:
    """A hash of each option that is not stored and yet may be a setting, as a variable's value may."""
    by_place: dict[str, list[Any]] = {}
    for _, place, value in _unstored_options(config):
        if value != REDACTED:
            by_place.setdefault(OPTION_PIN + place, []).append(value)
    return {name: _slow_hash(json.dumps(values), name) for name, values in by_place.items()}


def keys_in(config: Section) -> list[str]:
    """The options that hold a key. The key is no part of what a run is."""
    unstored = _unstored_options(config)
    return list(dict.fromkeys(f"{place} of {name}" for name, place, value in unstored if REDACTED in str(value)))


def _unstored_options(config: Section) -> Iterator[tuple[str, str, Any]]:
    """Yield each option that is not stored: its function, its place, and its value less what surely is a key.

    What only may be a key counts as one if it comes from a variable, since that is where keys are kept.
    """
    for _, entry in functions_in(config):
        given = options_of(entry)
        forms = (entry.options, given, hide(given), hide(given, least=SURELY))
        for (place, written), (_, value), (_, hidden), (_, kept) in zip(*map(leaves, forms), strict=True):
            if variable := variable_in(written):
                yield entry.name, place, REDACTED if hide(value, variable) == REDACTED else hidden
            elif hidden != value:
                yield entry.name, place, kept


@functools.cache
def _slow_hash(text: str, salt: str) -> str:
    """Hash with scrypt. The text may be a weak password, which a quick hash would give away."""
    return hashlib.scrypt(text.encode(), salt=json.dumps(salt).encode(), n=2**14, r=8, p=1, dklen=8).hex()


def _from_workspace(stored: FunctionEntry, place: str) -> dict[str, Any]:
    """The options of the entry in pipelines.yaml that differs from a stored one only in its keys.

    All else has to match, so that a run from elsewhere cannot send a key to another function or URL.
    """
    found = {}
    with contextlib.suppress(InputError):
        for entry in _entries_named(stored.name, PipelinesFile(find_root() / "pipelines.yaml", lambda keys: Pipeline)):
            if _apart_from_keys(entry) == _apart_from_keys(stored):
                found[json.dumps(entry.options, sort_keys=True)] = entry.options
    if len(found) == 1:
        return next(iter(found.values()))
    cause = "gives it several different ones" if found else "has no pipeline that lists it with the same options"
    raise InputError(
        f"{stored.name}: its option {place} held a key, which is never stored, and pipelines.yaml {cause}. "
        "List it there with the run's options and one key, best as {env: NAME} with the key in that variable."
    )


def _entries_named(name: str, pipelines: PipelinesFile) -> Iterator[FunctionEntry]:
    """Every verifier or environment of that name, in any pipeline or arm."""
    for _, section in sections_in(pipelines.gather_all()):
        if isinstance(section, dict) and section.get("name") == name:
            with contextlib.suppress(ValidationError):
                yield FunctionEntry(name=name, options=section.get("options", {}))


def _apart_from_keys(entry: FunctionEntry) -> Any:
    return without_key_variables(hide(entry.options))


def withhold(overrides: Sequence[str]) -> list[str]:
    """Take the keys out of overrides, since Prefect stores a flow's parameters. `give_back` undoes it."""
    shown = []
    for override in overrides:
        key, _, text = override.partition("=")
        value = parse_yaml(text, f"--set {key}").data
        if hide(value, key.rpartition(".")[2]) == value:
            shown.append(override)
        else:
            shown.append(f"{key}={REDACTED}")
            _withheld[shown[-1]] = override
    return shown


def give_back(overrides: Sequence[str]) -> list[str]:
    return [_withheld.get(override, override) for override in overrides]
