"""Attention over a prefix tree that skips what the tree's mask hides.

Most of a tree's mask is closed, and a dense kernel would compute it all the same. Here the queries go in
blocks, each with only the keys that one of its queries can see.
"""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from verigrad.model.fast.block_attention import Block, attend_in_blocks

_NAME = "verigrad_tree"
# Gathering keys is a copy, which pays only if it leaves out enough of them.
_WORTH_GATHERING = 0.8
# Queries in a block.
_SIZES = (96, 48, 24, 16, 8)
# Starting a kernel costs a GPU more than wasted work does.
_GPU_SIZE = 4096
# Beside the work of one query on one key: to gather a key, and to start a block.
_KEY_COST, _BLOCK_COST = 8, 3000


class TreeMask:
    """Cut into blocks once for all layers that have the same window."""

    def __init__(self, mask: torch.Tensor, positions: Sequence[int]) -> None:
        """`mask` is additive, and [queries, keys]. `positions` are the keys', of which the queries are the last."""
        self._mask, self._positions = mask, positions
        self._blocks: dict[tuple[int | None, int], list[Block]] = {}

    def blocks(self, window: int | None, copies: int) -> list[Block]:
        """With each query as many times as there are heads that share their keys."""
        if (window, copies) not in self._blocks:
            mask = self._mask
            if window:
                positions = torch.tensor(self._positions, device=mask.device)
                too_far = positions <= positions[-len(mask) :, None] - window
                mask = mask.masked_fill(too_far, torch.finfo(mask.dtype).min)
            self._blocks[window, copies] = [_block(rows, copies) for rows in mask.split(_block_size(mask))]
        return self._blocks[window, copies]


def windows_of(config: Any) -> list[int | None]:
    """For each layer, how many tokens it attends to, its own included. None is all of them."""
    window, kinds = getattr(config, "sliding_window", None), getattr(config, "layer_types", None)
    return [window if kind == "sliding_attention" else None for kind in kinds] if kinds else [window]


def _block_size(mask: torch.Tensor) -> int:
    """Small where neighbours share few keys, as answers do while they are decoded."""
    if not mask.is_cpu:
        return _GPU_SIZE
    visible = (mask == 0).numpy()

    def cost(size: int) -> int:
        blocks = (visible[first : first + size] for first in range(0, len(visible), size))
        return sum(_BLOCK_COST + min(rows.size, rows.any(0).sum() * (len(rows) + _KEY_COST)) for rows in blocks)

    return min(_SIZES, key=cost)


def _block(rows: torch.Tensor, copies: int) -> Block:
    keys = (rows == 0).any(0).nonzero()[:, 0]
    if len(keys) < _WORTH_GATHERING * rows.shape[1]:
        return Block(len(rows), keys, rows[:, keys].repeat(copies, 1))
    return Block(len(rows), None, rows.repeat(copies, 1))


def _attend(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    tree_mask: TreeMask | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    if tree_mask is None or options.get("position_bias") is not None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    windows = windows_of(getattr(module, "config", None))
    blocks = tree_mask.blocks(windows[module.layer_idx if len(windows) > 1 else 0], query.shape[1] // key.shape[1])
    return attend_in_blocks(query, key, value, blocks, options.get("scaling")), None


def use_tree_attention(model: Any) -> bool:
    """Calls without `tree_mask` compute what they did before. False means that the model keeps its own attention."""
    if model.config._attn_implementation == "sdpa" and model.is_backend_compatible():
        AttentionInterface.register(_NAME, _attend)
        AttentionMaskInterface.register(_NAME, sdpa_mask)
        model.set_attn_implementation(_NAME)
    return bool(model.config._attn_implementation == _NAME)
