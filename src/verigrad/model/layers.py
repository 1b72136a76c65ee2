"""Save memory in a model's repeated layers, by sharding them or by checkpointing their activations.

With FSDP, each rank holds a slice of the frozen base's layers, and all of the adapter, the embeddings and the head.
"""

from enum import IntEnum
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from verigrad.util import ranks
from verigrad.util.errors import InputError


class _Pass(IntEnum):
    """The lowest that any rank wishes for goes first."""

    FORWARD = 0
    FORWARD_AND_BACKWARD = 1
    NONE = 2


class PassSynchronizer:
    """Keeps ranks in step. Every pass gathers layers from all, so one with less to do makes empty passes.

    A pass that keeps a graph must have its backward pass before the next one.
    """

    def __init__(self, backbone: Any) -> None:
        self._backbone = backbone
        self._is_accompanying = False
        backbone.register_forward_pre_hook(self._before_pass, prepend=True)

    def finish(self) -> None:
        """Returns once no rank has a pass left."""
        self._wait_for(_Pass.NONE)

    def _before_pass(self, *_: Any) -> None:
        if not self._is_accompanying:
            self._wait_for(_Pass.FORWARD_AND_BACKWARD if torch.is_grad_enabled() else _Pass.FORWARD)

    def _wait_for(self, wish: _Pass) -> None:
        while (turn := ranks.least(wish)) != wish:
            self._is_accompanying = True
            with torch.set_grad_enabled(turn == _Pass.FORWARD_AND_BACKWARD):
                ids = torch.zeros(1, 2, dtype=torch.long, device=self._backbone.device)
                states = self._backbone(input_ids=ids, use_cache=False)[0]
                if states.requires_grad:
                    states.backward(torch.zeros_like(states))
            self._is_accompanying = False


def shard(base: Any, device: str) -> PassSynchronizer:
    """Shard a model that is on the CPU. It moves a layer at a time, so that the device never holds all of it."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(device, (ranks.count(),))
    layers = _repeated_layers(base, "model.parallel")
    frozen = {each for layer in layers for each in layer.parameters() if not each.requires_grad}
    whole = set(base.parameters()) - frozen
    for module in (*layers, base.base_model):
        fully_shard(module, mesh=mesh, reshard_after_forward=True, ignored_params=whole)
    base.to(device)
    return PassSynchronizer(base.base_model)


def _repeated_layers(model: Any, key: str) -> list[torch.nn.Module]:
    """A model's transformer blocks. `key` is the setting that needs them."""
    layers: list[torch.nn.Module] = [each for each in model.modules() if isinstance(each, GradientCheckpointingLayer)]
    if not layers:
        raise InputError(f"{key}: transformers marks no repeated layers in {type(model).__name__}.")
    return layers


def checkpoint_activations(model: Any) -> None:
    """Recompute activations in the backward pass. transformers' own switch needs training mode, and so dropout."""
    for layer in _repeated_layers(model, "model.activation_checkpointing"):
        layer.forward = partial(_recomputed, layer.forward)


def has_checkpointed_activations(model: Any) -> bool:
    return any(getattr(each.forward, "func", None) is _recomputed for each in model.modules())


def _recomputed(forward: Any, *arguments: Any, **options: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*arguments, **options)
    return checkpoint(partial(forward, **options), *arguments, use_reentrant=False, preserve_rng_state=False)
