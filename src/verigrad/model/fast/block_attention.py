"""Attention in blocks of queries, each with keys and a mask of its own.

Shapes: H heads, K heads of keys, T queries, D a head's width.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch


class Block(NamedTuple):
    queries: int
    # Positions of the keys, or None for all of them.
    keys: torch.Tensor | None
    # [H / K x queries, keys], to be added to the scores.
    mask: torch.Tensor

    def among(self, states: torch.Tensor) -> torch.Tensor:
        return states if self.keys is None else states.index_select(2, self.keys)


def attend_in_blocks(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, blocks: Sequence[Block], scale: float | None
) -> torch.Tensor:
    """[1, T, H, D], from a query of [1, H, T, D]."""
    if query.is_cpu and torch.is_grad_enabled() and query.shape[-1] == value.shape[-1]:
        return _OnCpu.apply(query, key, value, blocks, scale)
    attend = torch.nn.functional.scaled_dot_product_attention
    outputs = [
        attend(queries, block.among(key), block.among(value), attn_mask=block.mask, scale=scale)
        for queries, block in zip(_folded(query, key.shape[1], blocks), blocks, strict=True)
    ]
    return _joined(outputs, query.shape[1])


def _folded(states: torch.Tensor, key_heads: int, blocks: Sequence[Block]) -> list[torch.Tensor]:
    """Heads that share their keys become more queries of one head, so the keys are not copied for each."""
    parts = states.split([block.queries for block in blocks], dim=2)
    return [part.reshape(1, key_heads, -1, part.shape[-1]) for part in parts]


def _joined(parts: Sequence[torch.Tensor], heads: int) -> torch.Tensor:
    return torch.cat([part.reshape(1, heads, -1, part.shape[-1]).transpose(1, 2) for part in parts], dim=1)


class _OnCpu(torch.autograd.Function):
    """Autograd would keep every block's copy of its keys, and give each block a gradient as long as all of them."""

    @staticmethod
    def forward(
        context: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        blocks: Sequence[Block],
        scale: float | None,
    ) -> torch.Tensor:
        # The kernel takes it for granted that a head's values are side by side.
        query, key, value = (each if each.stride(-1) == 1 else each.contiguous() for each in (query, key, value))
        attend = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        found = [
            attend(queries, block.among(key), block.among(value), attn_mask=block.mask, scale=scale)
            for queries, block in zip(_folded(query, key.shape[1], blocks), blocks, strict=True)
        ]
        output = _joined([part for part, _ in found], query.shape[1])
        context.save_for_backward(query, key, value, output, *(log_mass for _, log_mass in found))
        context.blocks, context.scale = blocks, scale
        return output

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        query, key, value, output, *log_masses = context.saved_tensors
        of_queries, of_key, of_value = [], torch.zeros_like(key), torch.zeros_like(value)
        by_head = gradient.transpose(1, 2), query, output.transpose(1, 2)
        parts = (_folded(each, key.shape[1], context.blocks) for each in by_head)
        for block, log_mass, gradients, queries, outputs in zip(context.blocks, log_masses, *parts, strict=True):
            given = gradients, queries, block.among(key), block.among(value), outputs, log_mass
            own, *shared = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
                *given, dropout_p=0.0, is_causal=False, attn_mask=block.mask, scale=context.scale
            )
            of_queries.append(own)
            for total, part in zip((of_key, of_value), shared, strict=True):
                if block.keys is None:
                    total.add_(part)
                else:
                    total.index_add_(2, block.keys, part)
        return _joined(of_queries, query.shape[1]).transpose(1, 2), of_key, of_value, None, None
