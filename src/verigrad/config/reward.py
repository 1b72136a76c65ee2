"""The section that says how answers are rewarded."""

import re
from typing import Annotated, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)

from verigrad.config.function_options import FunctionEntry
from verigrad.config.values import Fraction, Number, OneOrMore, Section, Text, name_alone
from verigrad.problems import FAMILIES
from verigrad.problems.verifiers import BUILT_IN
from verigrad.util.errors import suggest
from verigrad.util.user_code import names_function

BUILT_IN_VERIFIERS = ("auto", *BUILT_IN, *FAMILIES)
TRL_REWARD = re.compile(r"trl\.rewards[.:](\w+)")


def _known_verifier(name: str) -> str:
    if not (name in BUILT_IN_VERIFIERS or names_function(name) or TRL_REWARD.fullmatch(name)):
        raise ValueError(f"there is no such verifier. {suggest(name, BUILT_IN_VERIFIERS)} Or give file.py:function")
    return name


class VerifierEntry(FunctionEntry):
    name: Annotated[Text, AfterValidator(_known_verifier)]
    weight: Annotated[Number, Field(ge=-1e6, le=1e6)] = 1.0
    pass_mark: Number | None = None
    decides: bool | None = None

    @property
    def is_built_in(self) -> bool:
        return self.name in BUILT_IN_VERIFIERS

    @field_validator("pass_mark")
    @classmethod
    def _one_is_no_mark_if_built_in(cls, mark: float | None, info: ValidationInfo) -> float | None:
        return None if mark == 1 and info.data.get("name") in BUILT_IN_VERIFIERS else mark

    @model_validator(mode="after")
    def _takes_what_it_is_given(self) -> Self:
        if self.options and self.name == "auto":
            raise ValueError("'auto' takes no options. Name the verifier that they are for, such as exact")
        if self.options and self.name in FAMILIES:
            raise ValueError(f"the {self.name} verifier takes no options")
        if self.pass_mark is not None and self.name in BUILT_IN_VERIFIERS:
            raise ValueError(f"pass_mark is for a reward function, and '{self.name}' says itself what is right")
        return self


Verifiers = Annotated[list[Annotated[VerifierEntry, BeforeValidator(name_alone)]], *OneOrMore]


class Reward(Section):
    verifiers: Verifiers = [VerifierEntry(name="auto")]
    timeout: Annotated[Number, Field(gt=0, le=3600)] = 10.0
    retry_seconds: Annotated[Number, Field(ge=0, le=86400)] = 60.0
    partial_credit: Fraction = 1.0
