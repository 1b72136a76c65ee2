"""The `options` of a user's function or environment. They may name environment variables, and may hold keys."""

import os
import re
from collections.abc import Iterator
from typing import Any, Self

from pydantic import JsonValue, field_serializer, model_validator

from verigrad.config.values import Section, Text
from verigrad.util.errors import InputError
from verigrad.util.redaction import REDACTED, hide, may_name_secret, remember_variable, variable_in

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


def with_variables_read(owner: str, options: dict[str, Any]) -> dict[str, Any]:
    """Replace each `{env: NAME}` by that variable's value."""

    def read(value: Any, name: str) -> Any:
        if variable := variable_in(value):
            if not os.environ.get(variable):
                raise InputError(
                    f"{owner}: its option {name} is read from the environment variable {variable}, which is not set."
                )
            remember_variable(name, variable)
            return os.environ[variable]
        if isinstance(value, dict):
            return {key: read(part, key) for key, part in value.items()}
        return [read(part, name) for part in value] if isinstance(value, list) else value

    return {name: read(value, name) for name, value in options.items()}


def without_key_variables(value: Any, name: str = "") -> Any:
    """Dumped settings in which a key looks the same whether it was written out or a variable holds it."""
    if variable_in(value) and may_name_secret(name):
        return REDACTED
    if isinstance(value, dict):
        return {key: without_key_variables(part, key) for key, part in value.items()}
    return [without_key_variables(part, name) for part in value] if isinstance(value, list) else value
