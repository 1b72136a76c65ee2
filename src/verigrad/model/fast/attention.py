"""Give a transformers model an attention that follows a layout of ours, and needs no mask over all of its tokens.

The model sees one row of T tokens. Queries are [1, H, T, D], keys and values [1, K, S, D], and a result [1, T, H, D].
"""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from verigrad.model.fast.causal_batches import CausalBatches
from verigrad.model.fast.masked_blocks import MaskedBlocks
from verigrad.model.fast.prefix_tree import Chain
from verigrad.model.tensors import on_device

_NAME = "verigrad_tree"


class Layout(Protocol):
    """Which keys each query sees. One serves every layer of a pass."""

    def attend(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, window: int | None, scale: float | None
    ) -> torch.Tensor: ...


def layout_of(chains: Sequence[Chain], device: torch.device, *, are_apart: bool = False) -> Layout:
    return MaskedBlocks(chains, are_apart=are_apart) if device.type == "cpu" else CausalBatches(chains, device)


def model_inputs(
    model: Any, tokens: Sequence[int], positions: Sequence[int], layout: Layout, logits_at: Sequence[int]
) -> dict[str, Any]:
    device = model.device
    return {
        "input_ids": on_device([tokens], device),
        "position_ids": on_device([positions], device),
        # Given any mask of four dimensions, transformers builds none of its own.
        "attention_mask": torch.ones(1, 1, 1, 1, dtype=torch.bool, device=device),
        "tree_layout": layout,
        "logits_to_keep": on_device(logits_at, device),
    }


def windows_of(config: Any) -> list[int | None]:
    """For each layer, how many tokens it attends to, its own included. None is all of them."""
    window, kinds = getattr(config, "sliding_window", None), getattr(config, "layer_types", None)
    if kinds:
        return [window if kind == "sliding_attention" else None for kind in kinds]
    # A stored configuration may have the key though its model has no windows, and ignores it.
    return [window if hasattr(type(config), "sliding_window") else None]


def _attend(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    tree_layout: Layout | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    if tree_layout is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    windows = windows_of(getattr(module, "config", None))
    window = windows[module.layer_idx if len(windows) > 1 else 0] or options.get("sliding_window")
    # In mixed precision, the rotation by position leaves queries and keys in float32.
    return tree_layout.attend(query.to(value.dtype), key.to(value.dtype), value, window, options.get("scaling")), None


def use_tree_attention(model: Any) -> bool:
    """Switch a model to tree attention, and say whether it took. Calls without a layout compute what they did."""
    if model.config._attn_implementation == "sdpa" and model.is_backend_compatible():
        AttentionInterface.register(_NAME, _attend)
        AttentionMaskInterface.register(_NAME, sdpa_mask)
        model.set_attn_implementation(_NAME)
    return bool(model.config._attn_implementation == _NAME)
