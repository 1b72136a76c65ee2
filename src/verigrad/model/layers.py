"""A model's layers: which repeat, activation checkpointing on those, and other ways to compute one."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from verigrad.util.errors import InputError


def repeated_layers(model: Any, key: str) -> list[torch.nn.Module]:
    """`key` is the setting that needs them."""
    if not (layers := [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]):
        raise InputError(f"{key}: transformers marks no repeated layers in {type(model).__name__}.")
    return list(layers)


def replace_forward(module: torch.nn.Module, forward: Callable[..., Any]) -> None:
    """`forward` is given the module first. It is held weakly, so that a dropped model is freed at once."""
    module.forward = partial(forward, weakref.proxy(module))


def checkpoint_activations(model: Any) -> None:
    """transformers' own switch acts only in training mode, which would turn dropout on too."""
    for layer in repeated_layers(model, "model.activation_checkpointing"):
        layer.forward = partial(_recomputed, layer.forward)


def _recomputed(forward: Any, *arguments: Any, **options: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*arguments, **options)
    return checkpoint(partial(forward, **options), *arguments, use_reentrant=False, preserve_rng_state=False)
