"""A comparison of pipelines. docs/comparing.md explains each key."""

from typing import Annotated, Any

from pydantic import AfterValidator, Field

from verigrad.config.values import Budget, Listed, Section, Seed, Text, check_name

MAX_ARMS, MAX_SEEDS = 50, 100
_Keys = dict[str, Any]


class Comparison(Section):
    extends: Text | None = None
    seeds: Annotated[list[Seed], Field(min_length=2, max_length=MAX_SEEDS), *Listed] = [0, 1, 2]
    samples: Budget
    shared: _Keys | None = None
    arms: Annotated[
        dict[Annotated[str, AfterValidator(check_name)], _Keys | None], Field(min_length=2, max_length=MAX_ARMS)
    ]
