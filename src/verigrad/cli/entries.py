"""Turn a command's options into the entries that pipelines.yaml would hold."""

from collections.abc import Sequence
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from verigrad.util.errors import InputError

Entry = TypeVar("Entry", bound=BaseModel)


def pairs(option: str, given: Sequence[str]) -> dict[str, str]:
    for text in given:
        if not all(text.partition("=")):
            raise InputError(f"{option} {text}: expected NAME=VALUE.")
    return {name.strip(): value for name, _, value in (text.partition("=") for text in given)}


def entry_from_options(kind: type[Entry], **values: Any) -> Entry:
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        fault = error.errors()[0]
        given = "" if isinstance(fault["input"], dict) else f"{fault['input']!r}: "
        raise InputError(f"{given}{fault['msg'].removeprefix('Value error, ')}.") from error
