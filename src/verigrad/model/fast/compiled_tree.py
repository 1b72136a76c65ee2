"""Run a prefix tree through a model's layers in C, with a gradient in its adapter and its embeddings."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from verigrad.model.fast.compiled import CompiledModel, Rows, zeros
from verigrad.model.fast.prefix_tree import Chain, addresses_of


def run_tree(
    model: Any,
    tokens: Sequence[int],
    positions: Sequence[int],
    chains: Sequence[Chain],
    past: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The last layer's output for each token, and the [layers, 2, heads, slots, width] keys and values.

    Slots are numbered as the tree's nodes are. The first ones may be the `past` of an earlier call.
    """
    compiled = CompiledModel(model)
    embeddings = compiled.backbone.embed_tokens(torch.tensor(tokens))
    rows = Rows(compiled, positions, addresses_of(chains))
    return _Layers.apply(compiled, rows, chains, torch.is_grad_enabled(), past, embeddings, *compiled.adapters)


class _Layers(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        model: CompiledModel,
        rows: Rows,
        chains: Sequence[Chain],
        keeps: bool,
        past: torch.Tensor | None,
        embeddings: torch.Tensor,
        *adapters: torch.Tensor,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        context.earlier = 0 if past is None else past.shape[3]
        shape = model.store_shape(context.earlier + len(embeddings))
        depth = model.described.depth
        # With no gradient, a layer's keys and values are not needed after it.
        stores = zeros(depth, *shape) if keeps or past is not None else zeros(*shape).expand(depth, *shape)
        if past is not None:
            stores[:, :, :, : context.earlier] = past
        model.use_stores(stores)
        states, kept = model.forward(rows, embeddings, keeps=keeps)
        # The rows point into the chains' paths.
        context.parts = model, rows, chains
        context.save_for_backward(kept, stores, *adapters)
        context.set_materialize_grads(False)
        context.shape = states.shape
        return states, stores

    @staticmethod
    @once_differentiable
    def backward(
        context: Any, of_states: torch.Tensor | None, given: torch.Tensor | None
    ) -> tuple[torch.Tensor | None, ...]:
        (model, rows, _), (kept, stores, *_) = context.parts, context.saved_tensors
        of_stores = zeros(*stores.shape) if given is None else zeros(*stores.shape).copy_(given)
        gradients = model.backward(rows, kept, zeros(*context.shape) if of_states is None else of_states, of_stores)
        of_past = of_stores[:, :, :, : context.earlier] if context.earlier else None
        return None, None, None, None, of_past, *gradients
