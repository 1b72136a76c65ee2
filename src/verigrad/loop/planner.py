"""What a plan asks of its kind."""

from typing import Generic, TypeVar

from verigrad.config.schema import Pipeline

_Config = TypeVar("_Config", bound=Pipeline, covariant=True)


class Planner(Generic[_Config]):
    def __init__(self, config: _Config) -> None:
        self.config = config
