"""FSDP: each rank holds a slice of the frozen base's layers, and all of the adapter, the embeddings and the head."""

from enum import IntEnum
from typing import Any

import torch

from verigrad.model.layers import repeated_layers
from verigrad.util import ranks


class _Pass(IntEnum):
    """The lowest that any rank wishes for goes first."""

    FORWARD = 0
    FORWARD_AND_BACKWARD = 1
    NONE = 2


class PassSynchronizer:
    """A layer is gathered from all ranks in every pass, so a rank with less to do makes empty passes for the others.

    A pass that keeps a graph must have its backward pass before the next one.
    """

    def __init__(self, backbone: Any) -> None:
        self._backbone, self._is_accompanying = backbone, False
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
    """Takes a model on the CPU, and moves it a layer at a time, so that the device never holds all of it."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh, layers = init_device_mesh(device, (ranks.count(),)), repeated_layers(base, "model.parallel")
    frozen = {each for layer in layers for each in layer.parameters() if not each.requires_grad}
    whole = set(base.parameters()) - frozen
    for module in (*layers, base.base_model):
        fully_shard(module, mesh=mesh, reshard_after_forward=True, ignored_params=whole)
    base.to(device)
    return PassSynchronizer(base.base_model)
