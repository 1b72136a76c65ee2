"""The key `tracking`: the experiment trackers that a run's metrics go to. docs/tracking.md explains it."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, model_validator

from verigrad.config.values import Section, Text, name_alone
from verigrad.util.redaction import hide

TrackerName = Literal["mlflow", "tensorboard", "wandb"]
_KEYS = {"mlflow": ("uri", "project"), "tensorboard": ("folder",), "wandb": ("folder", "project")}


class Tracker(Section):
    name: TrackerName
    uri: Text | None = None
    folder: Text | None = None
    project: Text | None = None
    run_name: Text | None = None

    @model_validator(mode="after")
    def _takes_what_it_is_given(self) -> Self:
        own = (*_KEYS[self.name], "run_name")
        for key, value in self:
            if value and key not in ("name", *own):
                raise ValueError(f"{self.name} takes no {key}. Its keys are {', '.join(own)}")
        if hide(self.uri) != self.uri:
            raise ValueError("its uri holds a password, which would be stored. Put that URI in MLFLOW_TRACKING_URI")
        return self


def _as_entries(value: Any) -> list[Any]:
    return [name_alone(each) for each in (value if isinstance(value, list) else [] if value is None else [value])]


def _each_once(trackers: list[Tracker]) -> list[Tracker]:
    if len({tracker.name for tracker in trackers}) < len(trackers):
        raise ValueError("a tracker is listed twice")
    return trackers


Trackers = Annotated[list[Tracker], BeforeValidator(_as_entries), AfterValidator(_each_once)]
