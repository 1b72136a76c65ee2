"""Tree attention on a CPU: a few queries at a time, each block with only the keys that it sees and a small mask."""

import itertools
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch

from verigrad.model.fast.prefix_tree import Chain
from verigrad.model.tensors import additive_mask

# Gathering keys is a copy, which pays only if it leaves out enough of them.
_WORTH_GATHERING = 0.8
# Queries in a block that chains share, and in one of a long chain's own.
_SIZES, _LONG_BLOCK = (96, 48, 24, 16, 8), 128
# Beside the work of one query on one key: to gather a key, and to start a block.
_KEY_COST, _BLOCK_COST = 8, 3000
# A chain with more queries has blocks of its own. Shorter ones share blocks, within stretches of so many queries.
_LONG_CHAIN, _STRETCH = 256, 1024


class Block(NamedTuple):
    queries: int
    keys: torch.Tensor | slice
    # [H / K x queries, keys], to be added to the scores.
    mask: torch.Tensor

    def among(self, states: torch.Tensor) -> torch.Tensor:
        return states[:, :, self.keys] if isinstance(self.keys, slice) else states.index_select(2, self.keys)

    def add_to(self, states: torch.Tensor, own: torch.Tensor) -> None:
        if isinstance(self.keys, slice):
            self.among(states).add_(own)
        else:
            states.index_add_(2, self.keys, own)


class MaskedBlocks:
    def __init__(self, chains: Sequence[Chain], *, are_apart: bool = False) -> None:
        """Chains that `are_apart` each have many keys that no other sees, so only the shortest share blocks."""
        self._chains = chains
        self._long_chain = min(_SIZES) if are_apart else _LONG_CHAIN
        self._blocks: dict[tuple[int | None, int], list[Block]] = {}

    def attend(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, window: int | None, scale: float | None
    ) -> torch.Tensor:
        blocks = self.blocks(window, query.shape[1] // key.shape[1], query.dtype)
        return attend_in_blocks(query, key, value, blocks, scale)

    def blocks(self, window: int | None, copies: int, dtype: torch.dtype) -> list[Block]:
        """A mask has each query as many times as there are heads that share their keys."""
        if (window, copies) not in self._blocks:
            self._blocks[window, copies] = list(self._cut(window, _Masks(copies, dtype)))
        return self._blocks[window, copies]

    def _cut(self, window: int | None, masks: "_Masks") -> Iterator[Block]:
        longest = max(len(chain.path) for chain in self._chains)
        reach = min(window or longest, longest)
        band = cache(lambda queries: masks.of(_visible(queries, min(longest, reach + queries - 1), reach)))
        ends = itertools.accumulate(chain.queries for chain in self._chains)
        stretches = (end // _STRETCH for end in ends)
        for (is_long, _), members in itertools.groupby(
            self._chains, lambda c: (c.queries > self._long_chain, next(stretches))
        ):
            chains = list(members)
            if not is_long:
                yield from _shared_blocks(chains, reach, masks)
                continue
            # Every mask of a long chain is a view of one band, so together they take no more room than one.
            for path, queries in chains:
                for first in range(len(path) - queries, len(path), _LONG_BLOCK):
                    stop = min(first + _LONG_BLOCK, len(path))
                    keys = path[max(0, first - reach + 1) : stop]
                    yield Block(stop - first, _places(keys), band(stop - first)[:, -len(keys) :])


class _Masks(NamedTuple):
    copies: int
    dtype: torch.dtype

    def of(self, visible: np.ndarray) -> torch.Tensor:
        return additive_mask(torch.from_numpy(~visible).repeat(self.copies, 1), self.dtype)


def _visible(queries: int, keys: int, reach: int) -> np.ndarray:
    """[queries, keys] along one path, which the queries end."""
    earlier, too_far = (np.tri(queries, keys, keys - queries - back, dtype=bool) for back in (0, reach))
    return earlier & ~too_far


def _places(keys: np.ndarray) -> torch.Tensor | slice:
    """Keys that lie side by side need no copy."""
    return slice(keys[0], keys[-1] + 1) if (np.diff(keys) == 1).all() else torch.from_numpy(keys)


def _shared_blocks(chains: Sequence[Chain], reach: int, masks: _Masks) -> Iterator[Block]:
    keys = np.unique(np.concatenate([chain.path for chain in chains]))
    visible = np.zeros((sum(chain.queries for chain in chains), len(keys)), dtype=bool)
    first = 0
    for path, queries in chains:
        visible[first : first + queries, keys.searchsorted(path)] = _visible(queries, len(path), reach)
        first += queries
    size = _block_size(visible)
    for rows in np.split(visible, range(size, len(visible), size)):
        seen = np.flatnonzero(rows.any(0))
        if len(seen) >= _WORTH_GATHERING * len(keys):
            seen = np.arange(len(keys))
        yield Block(len(rows), _places(keys[seen]), masks.of(rows[:, seen]))


def _block_size(visible: np.ndarray) -> int:
    """The cheapest number of queries for a block. It is small where neighbours share few keys, as in decoding."""

    def cost(size: int) -> int:
        blocks = (visible[first : first + size] for first in range(0, len(visible), size))
        return sum(_BLOCK_COST + min(rows.size, rows.any(0).sum() * (len(rows) + _KEY_COST)) for rows in blocks)

    return min(_SIZES, key=cost)


def attend_in_blocks(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, blocks: Sequence[Block], scale: float | None
) -> torch.Tensor:
    """Attend block by block, each with its own keys and mask. A query of [1, H, T, D] gives [1, T, H, D]."""
    if torch.is_grad_enabled() and query.shape[-1] == value.shape[-1]:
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
            own, *shared = _block_gradients(*given, block.mask, context.scale)
            of_queries.append(own)
            for total, part in zip((of_key, of_value), shared, strict=True):
                block.add_to(total, part)
        return _joined(of_queries, query.shape[1]).transpose(1, 2), of_key, of_value, None, None


def _block_gradients(
    gradient: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    output: torch.Tensor,
    log_mass: torch.Tensor,
    mask: torch.Tensor,
    scale: float | None,
) -> Sequence[torch.Tensor]:
    """The gradients of a block's queries, keys and values."""
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
    options = {"dropout_p": 0.0, "is_causal": False, "scale": scale}
    heads, queries = query.shape[1:3]
    if heads % 2 == 0 or queries % 2 or queries < _LONG_BLOCK:
        return kernel(gradient, query, key, value, output, log_mass, attn_mask=mask, **options)
    # The kernel gives each thread whole heads, so with an odd number one would wait. Each half becomes a batch's row.
    gradient, query, output, log_mass = (
        each[0].unflatten(1, (2, -1)).transpose(0, 1) for each in (gradient, query, output, log_mass)
    )
    key, value, mask = key.expand(2, -1, -1, -1), value.expand(2, -1, -1, -1), mask.unflatten(0, (2, 1, -1))
    own, of_key, of_value = kernel(gradient, query, key, value, output, log_mass, attn_mask=mask, **options)
    return own.transpose(0, 1).flatten(1, 2)[None], of_key[:1] + of_key[1:], of_value[:1] + of_value[1:]
