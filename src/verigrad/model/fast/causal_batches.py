"""Tree attention on a GPU, by torch's own causal kernels.

Each chain becomes a row that holds its whole path, and rows of like sizes make a batch. So a shared prompt goes through
every other layer once, and only attention reads it for each answer. Padding comes last, where no real query sees it.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.attention.bias import CausalBias, causal_lower_right
from torch.nn.functional import embedding, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from verigrad.model.fast.prefix_tree import Chain
from verigrad.model.tensors import on_device, padded_length

# A row's queries start at a multiple of this, so that answers which part a few tokens apart share a batch.
_ALIGNMENT = 64
# The kernels know no window. Past one, this many queries at a time have a mask, whose size is then bounded.
_QUERIES_A_WINDOW = 512
# In one batch, which holds a copy of each.
_MOST_KEYS = 2**16


class _Shape(NamedTuple):
    queries: int
    keys: int
    window: int | None


class _Row(NamedTuple):
    shape: _Shape
    path: np.ndarray
    # The places among the pass's queries of the path's last tokens.
    queries: range


class _Batch(NamedTuple):
    shape: _Shape
    # [rows, queries] and [rows, keys].
    queries: torch.Tensor
    keys: torch.Tensor


class CausalBatches:
    def __init__(self, chains: Sequence[Chain], device: torch.device) -> None:
        self._chains, self._device = chains, device
        self._plans: dict[int | None, tuple[list[_Batch], torch.Tensor]] = {}

    def attend(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, window: int | None, scale: float | None
    ) -> torch.Tensor:
        if window not in self._plans:
            self._plans[window] = self._plan(window)
        batches, order = self._plans[window]
        outputs = []
        for batch in batches:
            attend = partial(_attend, batch, scale)
            # Where a row is mostly prompt, the backward pass copies it again and does not keep a copy for each.
            if torch.is_grad_enabled() and batch.shape.keys > 2 * batch.shape.queries:
                attend = partial(checkpoint, attend, use_reentrant=False, preserve_rng_state=False)
            outputs.append(attend(query, key, value))
        return embedding(order, torch.cat(outputs)).unflatten(-1, (query.shape[1], -1))[None]

    def _plan(self, window: int | None) -> tuple[list[_Batch], torch.Tensor]:
        """The batches, and where each of the pass's queries is among their outputs."""
        alike: dict[_Shape, list[_Row]] = defaultdict(list)
        for row in _rows_of(self._chains, window):
            alike[row.shape].append(row)
        batches, outputs = [], 0
        order = np.empty(sum(chain.queries for chain in self._chains), dtype=np.int64)
        for shape, rows in alike.items():
            queries, keys = (np.zeros((len(rows), length), dtype=np.int64) for length in shape[:2])
            for number, row in enumerate(rows):
                stop = len(row.path) - (shape.keys - shape.queries)
                own = np.arange(stop - len(row.queries), stop)
                queries[number, own], keys[number, : len(row.path)] = row.queries, row.path
                order[row.queries] = outputs + own
                outputs += shape.queries
            parts = (on_device(each, self._device).split(max(1, _MOST_KEYS // shape.keys)) for each in (queries, keys))
            batches += [_Batch(shape, *part) for part in zip(*parts, strict=True)]
        return batches, on_device(order, self._device)


def _rows_of(chains: Sequence[Chain], window: int | None) -> Iterator[_Row]:
    end = 0
    for path, queries in chains:
        end += queries
        first, offset = len(path) - queries, end - len(path)
        causal = min(len(path), window or len(path))
        if first < causal:
            prefix = first - first % _ALIGNMENT
            length = padded_length(causal - prefix)
            yield _Row(_Shape(length, prefix + length, None), path[:causal], range(offset + first, offset + causal))
        for start in range(max(first, causal), len(path), _QUERIES_A_WINDOW):
            stop = min(start + _QUERIES_A_WINDOW, len(path))
            length = padded_length(stop - start)
            shape = _Shape(length, causal + length, causal)
            yield _Row(shape, path[start - causal : stop], range(offset + start, offset + stop))


def _attend(
    batch: _Batch, scale: float | None, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor
) -> torch.Tensor:
    """[rows x queries, H x D]."""
    queries, keys, window = batch.shape
    # Not every kernel lets heads share their keys.
    copies = query.shape[1] // key.shape[1]
    key, value = (
        _take(each, batch.keys)[:, :, None].expand(-1, -1, copies, -1, -1).flatten(1, 2) for each in (key, value)
    )
    attend = partial(scaled_dot_product_attention, _take(query, batch.queries), key, value, scale=scale)
    if window:
        output = attend(attn_mask=torch.ones(queries, keys, dtype=torch.bool, device=key.device).tril(window).triu(1))
    else:
        output = attend(is_causal=True) if queries == keys else attend(attn_mask=_lower_right(queries, keys))
    return output.transpose(1, 2).flatten(2).flatten(0, 1)


def _lower_right(queries: int, keys: int) -> CausalBias:
    # Given its sizes at once, the class would reserve host memory for every pair of them, and never use it.
    bias = causal_lower_right(0, 0)
    bias.seq_len_q, bias.seq_len_kv = queries, keys
    return bias


def _take(states: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    """[rows, heads, tokens, D] of [1, heads, S, D]."""
    if not states.requires_grad:
        return states[0][:, places].transpose(0, 1)
    # Unlike indexing, this adds up a repeated place's gradients in a fixed order on a GPU.
    return embedding(places, states[0].transpose(0, 1).flatten(1)).unflatten(-1, (states.shape[1], -1)).transpose(1, 2)
