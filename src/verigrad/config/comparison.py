"""A comparison of pipelines, whose arms are named or come from a grid. docs/comparing.md explains each key."""

import itertools
import json
import math
import re
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue

from verigrad.config.values import Budget, Integer, Listed, Section, Seed, Text, check_name
from verigrad.util.hashing import digest
from verigrad.util.redaction import hide

MAX_ARMS, MAX_SEEDS, MAX_COMBINATIONS = 50, 100, 64
# The arm of a search that has none of the grid's keys.
UNCHANGED = "unchanged"
_Keys = dict[str, Any]
_LONGEST_NAME = 80


def _values_to_try(values: Any) -> Any:
    if not (isinstance(values, list) and values):
        raise ValueError("expected a dotted key and the values to try, as in training.learning_rate: [1e-4, 1e-3]")
    if len(values) > MAX_COMBINATIONS:
        raise ValueError(f"a grid may have {MAX_COMBINATIONS} combinations")
    if any(value in values[:number] for number, value in enumerate(values)):
        raise ValueError("a value is listed twice")
    return values


def _dotted(key: str) -> str:
    if not all(key.split(".")):
        raise ValueError("expected a dotted key, such as training.learning_rate")
    return key


def _searchable(grid: dict[str, list[JsonValue]]) -> dict[str, list[JsonValue]]:
    count = math.prod(map(len, grid.values()))
    if not 2 <= count <= MAX_COMBINATIONS:
        raise ValueError(f"it should have 2 to {MAX_COMBINATIONS} combinations, and has {count:,}")
    for outer, inner in itertools.permutations(grid, 2):
        if inner.startswith(f"{outer}."):
            raise ValueError(f"{inner} is a part of {outer}. List one of them")
    return grid


_Grid = dict[Annotated[str, AfterValidator(_dotted)], Annotated[list[JsonValue], BeforeValidator(_values_to_try)]]


class Comparison(Section):
    extends: Text | None = None
    seeds: Annotated[list[Seed], Field(min_length=2, max_length=MAX_SEEDS), *Listed] = [0, 1, 2]
    samples: Budget
    shared: _Keys | None = None
    # For a grid, `PipelinesFile` fills them in.
    arms: Annotated[
        dict[Annotated[str, AfterValidator(check_name)], _Keys | None], Field(min_length=2, max_length=MAX_ARMS)
    ] = {}
    grid: Annotated[_Grid, Field(max_length=MAX_COMBINATIONS), AfterValidator(_searchable)] = {}
    search_seeds: Annotated[list[Seed], Field(min_length=1, max_length=MAX_SEEDS), *Listed] = [1000]
    halvings: Annotated[Integer, Field(ge=0, le=5)] = 2

    def conflict(self) -> tuple[str, str] | None:
        """A key whose value does not go with another's, and the cause."""
        if self.grid and self.arms:
            return "grid", "give 'arms' or 'grid', not both. The grid's combinations are the arms"
        if not (self.grid or self.arms):
            return "arms", "'arms' or 'grid' is required"
        stated = sorted(self.model_fields_set & {"search_seeds", "halvings"})
        if stated and not self.grid:
            return stated[0], f"'{stated[0]}' is for a comparison that has a 'grid'"
        used = sorted({*self.seeds} & {*self.search_seeds})
        if used and self.grid:
            return "seeds", f"seed {used[0]} is in search_seeds too, and the winner must be tested on fresh seeds"
        return None

    @property
    def combinations(self) -> dict[str, _Keys]:
        """The grid's values by dotted key, for each arm by name. The last key varies fastest."""
        every = [dict(zip(self.grid, values, strict=True)) for values in itertools.product(*self.grid.values())]
        names = list(map(_name_of, every))
        # Some file systems are blind to case.
        if len({name.lower() for name in names}) < len(names):
            names = [f"{name}-{digest(values)[:6]}" for name, values in zip(names, every, strict=True)]
        return dict(zip(names, every, strict=True))


def _name_of(values: _Keys) -> str:
    """Such as `learning_rate-0.001_rank-8`. It depends on the values alone, so a grid can grow and keep its runs."""
    parts = []
    for key, value in hide(values).items():
        text = value if isinstance(value, str) else json.dumps(value).replace("+", "")
        parts.append(f"{key.rpartition('.')[2]}-{text}")
    name = "_".join(parts)
    is_plain = re.fullmatch(rf"[A-Za-z][\w.-]{{,{_LONGEST_NAME}}}", name)
    return name if is_plain else f"arm-{digest(values)[:8]}"


def nested(values: _Keys) -> _Keys:
    """Dotted keys as the sections that a pipeline is written in."""
    sections: _Keys = {}
    for key, value in values.items():
        *outer, last = key.split(".")
        section = sections
        for part in outer:
            section = section.setdefault(part, {})
        section[last] = value
    return sections
