"""The `schedule` section of a pipeline."""

import re
from datetime import datetime
from typing import Annotated, Any, Self
from zoneinfo import available_timezones

from cronsim import CronSim, CronSimError
from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from verigrad.config.values import Listed, Number, Section, Text
from verigrad.util.errors import nearest

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_UNITS = "s|secs?|seconds?|m|mins?|minutes?|h|hours?|d|days?|w|weeks?"


def _as_seconds(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if not (match := re.fullmatch(rf"(\d+(?:\.\d+)?) ?({_UNITS})?", value.strip())):
        raise ValueError("expected seconds, or a number and a unit, such as 30m, 6h or 1d")
    return float(match[1]) * _SECONDS[(match[2] or "s")[0]]


def _valid_cron(expression: str) -> str:
    """Prefect alone would accept the 30th of February, and then never start a run."""
    if expression in ("@hourly", "@daily", "@weekly", "@monthly"):
        return expression
    try:
        if len(expression.split()) != 5:
            raise CronSimError("Wrong number of fields")
        CronSim(expression, datetime.now())
    except CronSimError as error:
        raise ValueError(f"{str(error).lower()}. Expected five fields, such as '0 2 * * *'") from error
    return expression


def _known_zone(name: str) -> str:
    if name != "UTC" and name not in (zones := available_timezones()):
        raise ValueError(f"there is no such time zone. Did you mean '{nearest(name, {'UTC', *zones})}'?")
    return name


class Schedule(Section):
    cron: Annotated[list[Annotated[Text, AfterValidator(_valid_cron)]], *Listed] = []
    interval: Annotated[Number, Field(ge=1, le=366 * _SECONDS["d"]), BeforeValidator(_as_seconds)] | None = None
    timezone: Annotated[Text, AfterValidator(_known_zone)] = "UTC"

    @property
    def is_set(self) -> bool:
        return bool(self.cron or self.interval)

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if self.cron and self.interval:
            raise ValueError("give cron or interval, not both")
        return self
