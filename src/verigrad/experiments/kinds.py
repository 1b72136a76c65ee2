"""The one place that chooses between the kinds of pipeline."""

from collections.abc import Collection

from verigrad.config.schema import Pipeline
from verigrad.control.kind import ControlKind
from verigrad.control.settings import ControlPipeline
from verigrad.loop.kind import Kind
from verigrad.text.kind import TextKind
from verigrad.text.settings import TextPipeline
from verigrad.util.errors import InputError


def settings_class(keys: Collection[str]) -> type[Pipeline]:
    """The class of a pipeline that has these top-level keys."""
    return ControlPipeline if "environment" in keys else TextPipeline


def kind_of(config: Pipeline) -> Kind:
    return ControlKind(config) if isinstance(config, ControlPipeline) else TextKind(require_text(config, ""))


def require_text(config: Pipeline, name: object) -> TextPipeline:
    if not isinstance(config, TextPipeline):
        raise InputError(f"{name}: trains in the environment {config.subject}, and this is only for language models.")
    return config
