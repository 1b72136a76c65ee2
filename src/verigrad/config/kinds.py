"""The two kinds of pipeline: one trains a language model, and the other a policy in an environment."""

from collections.abc import Mapping
from typing import Any

from verigrad.config.schema import Pipeline
from verigrad.control.settings import ControlPipeline
from verigrad.text.settings import TextPipeline


def is_control(values: Mapping[str, Any]) -> bool:
    return "environment" in values


def class_for(values: Mapping[str, Any]) -> type[TextPipeline] | type[ControlPipeline]:
    return ControlPipeline if is_control(values) else TextPipeline


def stored_pipeline(values: dict[str, Any]) -> Pipeline:
    """From the settings that a run wrote. Where they lack `decides`, a pass mark of 1 means that none was set."""
    for section in (values.get("reward") or {}, *((values.get("tasks") or {}).get("sources") or ())):
        for entry in section.get("verifiers") or ():
            if "decides" not in entry and entry.get("pass_mark") == 1:
                entry["pass_mark"] = None
    return class_for(values).model_validate(values)
