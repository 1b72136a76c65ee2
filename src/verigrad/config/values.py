"""The kinds of value that a key may hold."""

from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field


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


Integer = Annotated[int, BeforeValidator(_not_a_switch)]
Number = Annotated[float, BeforeValidator(_not_a_switch)]
Count = Annotated[Integer, Field(ge=1, le=1_000_000)]
CountOrZero = Annotated[Integer, Field(ge=0, le=1_000_000)]
Positive = Annotated[Number, Field(gt=0)]
NotNegative = Annotated[Number, Field(ge=0)]
Fraction = Annotated[Number, Field(ge=0, le=1)]
Seed = Annotated[Integer, Field(ge=0, lt=2**63)]
Text = Annotated[str, Field(min_length=1)]
# A list of distinct entries, where one entry alone may go without brackets.
Listed = (BeforeValidator(_as_list), AfterValidator(_distinct))
OneOrMore = (Field(min_length=1), BeforeValidator(_as_list))


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)
