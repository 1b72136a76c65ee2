"""The `options` of a user's function or environment. They may name environment variables, and may hold keys."""

import os
import re
from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import AfterValidator, JsonValue, PlainSerializer, SerializationInfo

from verigrad.util.errors import InputError
from verigrad.util.redaction import REDACTED, hide, may_name_secret, remember_variable, variable_in

# The context of a dump that keeps literal keys. It is for hashing and comparing, and never for storing.
WITH_KEYS = "with keys"
# How the name of an option's hash starts, among those of a plan's files.
OPTION_PIN = "the option "


def checked(options: dict[str, JsonValue]) -> dict[str, JsonValue]:
    """Refuses `{env: ...}` with a value that is no variable's name, since that may be the key itself."""
    for place, value in leaves(options):
        variable = variable_in(value)
        if variable is None or not may_name_secret(place.rpartition(".")[2]):
            continue
        if not re.fullmatch(r"[A-Za-z_]\w*", variable) or hide(variable) != variable:
            raise ValueError(f"{place}: env takes the name of an environment variable, such as JUDGE_KEY")
    # So that no message can quote its keys from now on.
    hide(options)
    return options


def dumped(options: dict[str, JsonValue], info: SerializationInfo) -> dict[str, JsonValue]:
    """Whatever is stored is dumped as JSON, so that form has no key."""
    return options if info.context == WITH_KEYS else dict(hide(options))


Options = Annotated[dict[str, JsonValue], AfterValidator(checked), PlainSerializer(dumped, when_used="json")]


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
    """With each `{env: NAME}` replaced by that variable's value."""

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
