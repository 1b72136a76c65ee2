"""The two kinds of pipeline: one trains a language model, and the other a policy in an environment."""

from collections.abc import Mapping
from typing import Any

from verigrad.control.settings import ControlPipeline
from verigrad.text.settings import TextPipeline


def is_control(values: Mapping[str, Any]) -> bool:
    return "environment" in values


def class_for(values: Mapping[str, Any]) -> type[TextPipeline] | type[ControlPipeline]:
    return ControlPipeline if is_control(values) else TextPipeline
