"""The kinds of value that a key may hold."""

import difflib
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, TypeAdapter
from pydantic_core import PydanticCustomError, core_schema

from verigrad.util.errors import InputError, suggest


def _not_a_switch(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _distinct(values: list[Any]) -> list[Any]:
    if len(set(values)) < len(values):
        raise ValueError("an entry is listed twice")
    return values


def holding(*slots: str, optional: Sequence[str] = ()) -> Callable[[str], str]:
    """Other braces are text, unless they look like a slot that is misspelt."""

    def check(template: str) -> str:
        for written in set(re.findall(r"\{\w+\}", template)) - {*slots, *optional}:
            for meant in difflib.get_close_matches(written, [*slots, *optional], n=1, cutoff=0.85):
                raise ValueError(f"it should hold {meant}, and {written} would stay as text")
        if not any(slot in template for slot in slots):
            raise ValueError(f"it should hold {' or '.join(slots)}")
        return template

    return check


def check_name(name: str) -> str:
    """For names that become folders."""
    if not re.fullmatch(r"\w[\w.-]{0,99}", name):
        raise ValueError("a name may hold up to 100 letters, digits, '.', '-' and '_'")
    return name


# True while settings are read that a run stored. They are whole, and no file that they name is run.
IS_STORED = ContextVar("is_stored", default=False)


@contextmanager
def as_stored() -> Iterator[None]:
    token = IS_STORED.set(True)
    try:
        yield
    finally:
        IS_STORED.reset(token)


Integer = Annotated[int, BeforeValidator(_not_a_switch)]
Number = Annotated[float, BeforeValidator(_not_a_switch)]
Count = Annotated[Integer, Field(ge=1, le=1_000_000)]
CountOrZero = Annotated[Integer, Field(ge=0, le=1_000_000)]
Budget = Annotated[Integer, Field(ge=1, le=10**12)]
Positive = Annotated[Number, Field(gt=0)]
NotNegative = Annotated[Number, Field(ge=0)]
Fraction = Annotated[Number, Field(ge=0, le=1)]
Seed = Annotated[Integer, Field(ge=0, lt=2**63)]
Text = Annotated[str, Field(min_length=1)]
# A list of distinct entries, where one entry alone may go without brackets.
Listed = (BeforeValidator(_as_list), AfterValidator(_distinct))
OneOrMore = (Field(min_length=1), BeforeValidator(_as_list))


class Section(BaseModel):
    # An error may reach Prefect's log, and its input may hold a key.
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, hide_input_in_errors=True)


_Settings = TypeVar("_Settings")


def is_stated(settings: Any, path: Sequence[str]) -> bool:
    """Whether the key at this path was given a value."""
    *outer, key = path
    for part in outer:
        settings = settings[part] if isinstance(settings, dict) else getattr(settings, part)
    return key in settings.model_fields_set


def with_default(settings: _Settings, path: Sequence[str], value: object) -> _Settings:
    """The settings with another value at this path, which does not count as stated."""
    key, *inner = path
    section: Any = settings
    if isinstance(section, dict):
        changed: Any = section | {key: with_default(section[key], inner, value)}
        return changed
    changed = section.model_copy(update={key: with_default(getattr(section, key), inner, value) if inner else value})
    # `model_copy` counts every update as stated.
    changed.model_fields_set.intersection_update(section.model_fields_set)
    return changed


def name_alone(value: Any) -> Any:
    return {"name": value} if isinstance(value, str) else value


@dataclass(frozen=True)
class ByName:
    """Marks a section whose `name` chooses its class, and so its other keys."""

    default: str
    names: Sequence[str]
    find: Callable[[str], type[Section] | None]
    advice: str = ""

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> core_schema.CoreSchema:
        # Dumped as the class that it has, and not as the base class that the field declares.
        as_it_is = core_schema.simple_ser_schema("any")
        return core_schema.no_info_plain_validator_function(self._validate, serialization=as_it_is)

    def inherited_by(self, name: object, settings: dict[str, Any]) -> dict[str, Any]:
        """Those of another class's settings that mean the same in this one. A misspelt key stays, to be refused."""
        old_name = settings.get("name", self.default)
        # Validation says what is wrong with a name, and where.
        with suppress(InputError):
            if name not in (None, old_name) and (old := self.find(str(old_name))) and (new := self.find(str(name))):
                dropped = old.model_fields.keys() - new.model_fields.keys()
                dropped.update(getattr(old, "not_inherited", ()), getattr(new, "not_inherited", ()))
                return {key: value for key, value in settings.items() if key not in dropped}
        return settings

    def _validate(self, value: Any) -> Section:
        if isinstance(value, Section):
            return value
        name = str(value.get("name", self.default)) if isinstance(value, dict) else self.default
        try:
            section: Any = self.find(name)
            if section is None:
                raise InputError(f"'{name}' is unknown. {suggest(name, self.names)} {self.advice}".strip())
        except InputError as error:
            raise PydanticCustomError("bad_name", "{cause}", {"cause": str(error)}) from None
        # Under its name, so that a fault's location says which class it was found in.
        named = {name: {**value, "name": name} if isinstance(value, dict) else value}
        made: Section = _by_name(section).validate_python(named)[name]
        if isinstance(value, dict) and "name" not in value:
            made.model_fields_set.discard("name")
        return made


def choice_at(section: type[BaseModel], key: str) -> ByName | None:
    marks = section.model_fields[key].metadata if key in section.model_fields else []
    return next((each for each in marks if isinstance(each, ByName)), None)


@functools.cache
def _by_name(section: Any) -> TypeAdapter[Any]:
    return TypeAdapter(dict[str, section])
