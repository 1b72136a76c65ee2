"""Token sequences stored once per shared prefix, and attention over that tree which skips what its mask hides."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask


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
    """Attend block by block, each with its own keys and mask. A query of [1, H, T, D] gives [1, T, H, D]."""
    if query.is_cpu and torch.is_grad_enabled() and query.shape[-1] == value.shape[-1]:
        return _OnCpu.apply(query, key, value, blocks, scale)
    attend = torch.nn.functional.scaled_dot_product_attention
    outputs = [
        attend(queries, block.among(key), block.among(value), attn_mask=block.mask, scale=scale)
        for queries, block in zip(_folded(query, key.shape[1], blocks), blocks, strict=True)
    ]
    return _joined(outputs, query.shape[1])


def _folded(states: torch.Tensor, key_heads: int, blocks: Sequence[Block]) -> list[torch.Tensor]:
    """Make heads that share their keys into more queries of one head, so that the keys are not copied for each."""
    parts = states.split([block.queries for block in blocks], dim=2)
    return [part.reshape(1, key_heads, -1, part.shape[-1]) for part in parts]


def _joined(parts: Sequence[torch.Tensor], heads: int) -> torch.Tensor:
    return torch.cat([part.reshape(1, heads, -1, part.shape[-1]).transpose(1, 2) for part in parts], dim=1)


class _OnCpu(torch.autograd.Function):
    """Block attention with its own backward pass. Autograd would keep keys and a full gradient for each block."""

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
    """A prefix tree's mask, cut into blocks once for all layers that have the same window."""

    def __init__(self, mask: torch.Tensor, positions: Sequence[int]) -> None:
        """`mask` is additive, and [queries, keys]. `positions` are the keys', of which the queries are the last."""
        self._mask, self._positions = mask, positions
        self._blocks: dict[tuple[int | None, int], list[Block]] = {}

    def blocks(self, window: int | None, copies: int) -> list[Block]:
        """The mask's blocks, with each query as many times as there are heads that share their keys."""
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
    """The cheapest number of queries for a block. It is small where neighbours share few keys, as in decoding."""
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
    """Switch a model to tree attention, and say whether it took. Calls without `tree_mask` compute what they did."""
    if model.config._attn_implementation == "sdpa" and model.is_backend_compatible():
        AttentionInterface.register(_NAME, _attend)
        AttentionMaskInterface.register(_NAME, sdpa_mask)
        model.set_attn_implementation(_NAME)
    return bool(model.config._attn_implementation == _NAME)


ROOT = -1


class PrefixTree:
    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.parents: list[int] = []
        self.positions: list[int] = []
        self._children: dict[tuple[int, int], int] = {}

    def __len__(self) -> int:
        return len(self.tokens)

    def append(self, parent: int, token: int) -> int:
        """A new node, even if `parent` already has such a child."""
        self.tokens.append(token)
        self.parents.append(parent)
        self.positions.append(0 if parent == ROOT else self.positions[parent] + 1)
        return len(self.tokens) - 1

    def add(self, tokens: Iterable[int], parent: int = ROOT) -> list[int]:
        """The nodes of a sequence that continues `parent`, made where they are missing."""
        path = []
        for token in tokens:
            if (parent, token) not in self._children:
                self._children[parent, token] = self.append(parent, token)
            parent = self._children[parent, token]
            path.append(parent)
        return path

    def visibility(self, start: int, stop: int) -> np.ndarray:
        """[stop - start, stop]: true where the column is the row's node or one of its ancestors."""
        visible = np.zeros((stop - start, stop), dtype=bool)
        for row, node in enumerate(range(start, stop)):
            parent = self.parents[node]
            if parent >= start:
                visible[row] = visible[parent - start]
            else:
                visible[row, self._path_to(parent)] = True
            visible[row, node] = True
        return visible

    def _path_to(self, node: int) -> list[int]:
        path = []
        while node != ROOT:
            path.append(node)
            node = self.parents[node]
        return path

    def model_inputs(
        self, start: int, stop: int, logits_at: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> dict[str, Any]:
        """Arguments that run nodes `start` to `stop` through a model whose cache holds the earlier ones."""
        hidden = torch.from_numpy(~self.visibility(start, stop)).to(device)
        mask = torch.zeros(hidden.shape, dtype=dtype, device=device).masked_fill_(hidden, torch.finfo(dtype).min)
        return {
            "input_ids": torch.tensor([self.tokens[start:stop]], device=device),
            "position_ids": torch.tensor([self.positions[start:stop]], device=device),
            "attention_mask": mask[None, None],
            "tree_mask": TreeMask(mask, self.positions[:stop]),
            "logits_to_keep": torch.tensor([node - start for node in logits_at], dtype=torch.long, device=device),
        }


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """How many leading tokens two sequences have in common."""
    return next(
        (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), min(len(first), len(second))
    )
