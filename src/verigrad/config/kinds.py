"""The two kinds of pipeline: one trains a language model, and the other a policy in an environment."""

from collections.abc import Mapping
from typing import Any

from verigrad.config.control import ControlPipeline
from verigrad.config.schema import Pipeline

AnyPipeline = Pipeline | ControlPipeline


def is_control(values: Mapping[str, Any]) -> bool:
    return "environment" in values


def class_for(values: Mapping[str, Any]) -> type[Pipeline] | type[ControlPipeline]:
    return ControlPipeline if is_control(values) else Pipeline


def stored_pipeline(values: dict[str, Any]) -> AnyPipeline:
    """From the settings that a run wrote. Where they lack `decides`, a pass mark of 1 means that none was set."""
    for section in (values.get("reward") or {}, *((values.get("tasks") or {}).get("sources") or ())):
        for entry in section.get("verifiers") or ():
            if "decides" not in entry and entry.get("pass_mark") == 1:
                entry["pass_mark"] = None
    return class_for(values).model_validate(values)


def planned_rounds(config: AnyPipeline) -> int:
    """What every schedule runs towards: `rounds`, unless `max_samples` is spent sooner."""
    return min(config.rounds, config.max_samples // config.samples_a_draw) if config.max_samples else config.rounds


def follows_run_length(config: AnyPipeline) -> bool:
    """Whether an update depends on how many rounds are planned."""
    return bool(config.training.decay_fraction or (config.robustness and config.robustness.follows_run_length))
