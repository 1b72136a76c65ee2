"""Mixed precision for a model whose every weight is trained: they stay in float32, and products are in bfloat16."""

from inspect import signature
from types import MethodType
from typing import Any

import torch

from verigrad.model.fast.lean_modules import replace_forward

_MARK = "verigrad_precision"


def use_mixed_precision(model: Any) -> None:
    """The output layer is also run by itself, so it has the same of its own."""
    for module in (model, model.get_output_embeddings()):
        replace_forward(module, _autocast)
    # Callers read from the signature what a model takes.
    model.forward.__signature__ = signature(MethodType(type(model).forward, model))
    setattr(model, _MARK, torch.bfloat16)


def _autocast(module: Any, *arguments: Any, **options: Any) -> Any:
    with torch.autocast(next(module.parameters()).device.type, torch.bfloat16):
        return module.__class__.forward(module, *arguments, **options)


def precision_of(model: Any) -> torch.dtype:
    """The type in which a model makes its products."""
    return getattr(model, _MARK, model.dtype)
