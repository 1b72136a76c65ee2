"""Attention over a prefix tree that skips what the tree's mask hides.

Most of a tree's mask is closed, and a dense kernel would compute it all the same. Here the queries go in
blocks, each with only the keys that one of its queries can see.
"""

from typing import Any, NamedTuple

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

_NAME = "verigrad_tree"
_BLOCK_QUERIES = 96
# Gathering keys is a copy, which pays only if it leaves out enough of them.
_WORTH_GATHERING = 0.8


class Block(NamedTuple):
    # Positions of the keys, or None for all of them.
    keys: torch.Tensor | None
    # [queries, keys], to be added to the scores.
    mask: torch.Tensor


def plan_blocks(mask: torch.Tensor) -> list[Block]:
    """Cut up an additive [queries, keys] mask, once for all layers."""
    blocks = []
    for rows in mask.split(_BLOCK_QUERIES):
        keys = (rows == 0).any(0).nonzero()[:, 0]
        blocks.append(Block(keys, rows[:, keys]) if len(keys) < _WORTH_GATHERING * mask.shape[1] else Block(None, rows))
    return blocks


def _attend(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    tree_blocks: list[Block] | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    if tree_blocks is None or any(options.get(name) is not None for name in ("softcap", "position_bias")):
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    heads, key_heads = query.shape[1], key.shape[1]
    outputs = []
    for queries, (keys, mask) in zip(query.split(_BLOCK_QUERIES, dim=2), tree_blocks, strict=True):
        # Heads that share their keys become more queries of one head, so the keys are not copied for each.
        output = torch.nn.functional.scaled_dot_product_attention(
            queries.reshape(1, key_heads, -1, queries.shape[-1]),
            key if keys is None else key.index_select(2, keys),
            value if keys is None else value.index_select(2, keys),
            attn_mask=mask.repeat(heads // key_heads, 1),
            scale=options.get("scaling"),
        )
        outputs.append(output.reshape(1, heads, len(mask), -1).transpose(1, 2))
    return torch.cat(outputs, dim=1), None


def use_tree_attention(model: Any) -> None:
    """Calls without `tree_blocks` compute what they did before. A model with attention of its own keeps it."""
    if model.config._attn_implementation == "sdpa" and model.is_backend_compatible():
        AttentionInterface.register(_NAME, _attend)
        AttentionMaskInterface.register(_NAME, sdpa_mask)
        model.set_attn_implementation(_NAME)
