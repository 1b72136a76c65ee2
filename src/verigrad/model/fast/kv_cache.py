"""A key-value cache that is written in place. transformers' own copies all of itself for every token."""

from typing import Any

import torch
from transformers import Cache, DynamicLayer

# The length limit is no guide to the size, since most answers end far short of it.
_GROWTH = 1.5


def growing_cache() -> Cache:
    return Cache(layer_class_to_replicate=_GrowingLayer)


def stores_with_room(cache: Any, tokens: int) -> list[list[torch.Tensor]]:
    """Each layer's keys and values, lengthened by entries that the caller is to write."""
    return [layer.lengthen(tokens) for layer in cache.layers]


class _GrowingLayer(DynamicLayer):
    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        super().lazy_initialization(key_states, value_states)
        self._stores = [states[..., :0, :] for states in (key_states, value_states)]

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *_: Any, **__: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """All are [1, heads, tokens, width]."""
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        start = self.get_seq_length()
        self.lengthen(key_states.shape[-2])
        assert self.keys is not None
        assert self.values is not None
        self.keys[..., start:, :], self.values[..., start:, :] = key_states, value_states
        return self.keys, self.values

    def lengthen(self, tokens: int) -> list[torch.Tensor]:
        start = self.get_seq_length()
        stop = start + tokens
        if stop > self._stores[0].shape[-2]:
            self._stores = [_enlarged(store[..., :start, :], int(stop * _GROWTH)) for store in self._stores]
        self.keys, self.values = (store[..., :stop, :] for store in self._stores)
        return self._stores


def _enlarged(filled: torch.Tensor, tokens: int) -> torch.Tensor:
    store = filled.new_empty(*filled.shape[:-2], tokens, filled.shape[-1])
    store[..., : filled.shape[-2], :] = filled
    return store
