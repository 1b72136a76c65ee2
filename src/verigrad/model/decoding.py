"""Run a model one token at a time, by the fast path or the plain one."""

from collections.abc import Sequence
from inspect import signature
from typing import Any, NamedTuple

import torch
from transformers import Cache, DynamicLayer

from verigrad.model.fast.compiled import CompiledSteps
from verigrad.model.fast.prefix_tree import PrefixTree

# Prompts go through in chunks, so that early tokens do not pay for attention over later ones.
_PREFILL_TOKENS = 512


class NextLogits(NamedTuple):
    # [N, V]. Rows with the same text so far share one of the N.
    logits: torch.Tensor
    index_of_row: dict[int, int]


class TreeDecoder:
    """Decodes all rows in one prefix tree, whose nodes are the entries of one key-value cache."""

    def __init__(self, model: Any, *, compiled: bool = False) -> None:
        self._model = model
        self._compiled = CompiledSteps(model) if compiled else None
        self._tree = PrefixTree()
        self._cache: Any = growing_cache()
        self._node_of_row: dict[int, int] = {}

    def start(self, prompts: Sequence[Sequence[int]]) -> NextLogits:
        """Begin one row for each prompt."""
        self._node_of_row = {row: self._tree.add(prompt)[-1] for row, prompt in enumerate(prompts)}
        return self._run_from(0)

    def advance(self, token_of_row: dict[int, int]) -> NextLogits:
        """Extend the given rows by a token each. The others are finished."""
        start = len(self._tree)
        steps = {row: (self._node_of_row[row], token) for row, token in token_of_row.items()}
        # Always new nodes: an equal one from another prompt has been run already, without its logits.
        nodes = {step: self._tree.append(*step) for step in dict.fromkeys(steps.values())}
        self._node_of_row = {row: nodes[step] for row, step in steps.items()}
        if not self._compiled:
            return self._run_from(start)
        logits = self._compiled.run(self._tree, start, [layer.lengthen(len(nodes)) for layer in self._cache.layers])
        return NextLogits(logits, {row: node - start for row, node in self._node_of_row.items()})

    def _run_from(self, first: int) -> NextLogits:
        ends = sorted(set(self._node_of_row.values()))
        chunks = []
        for start in range(first, len(self._tree), _PREFILL_TOKENS):
            stop = min(start + _PREFILL_TOKENS, len(self._tree))
            wanted = [node for node in ends if start <= node < stop]
            inputs = self._tree.model_inputs(start, stop, wanted, self._model.dtype, self._model.device)
            chunks.append(self._model(**inputs, cache=self._cache, use_cache=True).logits[0])
        index_of_node = {node: index for index, node in enumerate(ends)}
        logits = torch.cat(chunks) if len(chunks) > 1 else chunks[0]
        return NextLogits(logits, {row: index_of_node[node] for row, node in self._node_of_row.items()})


class PlainDecoder:
    """Decodes an ordinary batch. Its prompts must be equally long, so that it asks nothing of a model's padding."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._ids = torch.empty(0)
        self._cache: Any = None
        inner = model.get_base_model() if hasattr(model, "get_base_model") else model
        self._last_only = {"logits_to_keep": 1} if "logits_to_keep" in signature(inner.forward).parameters else {}

    def start(self, prompts: Sequence[Sequence[int]]) -> NextLogits:
        self._ids = torch.tensor(prompts, device=self._model.device)
        return self._run(range(len(prompts)))

    def advance(self, token_of_row: dict[int, int]) -> NextLogits:
        column = self._ids.new_tensor([[token_of_row.get(row, 0)] for row in range(len(self._ids))])
        self._ids = torch.cat([self._ids, column], dim=1)
        return self._run(list(token_of_row))

    def _run(self, rows: Sequence[int]) -> NextLogits:
        if self._cache is None:
            output = self._model(input_ids=self._ids, use_cache=True, **self._last_only)
        else:
            output = self._model(input_ids=self._ids[:, -1:], cache=self._cache, use_cache=True)
        # A model that returns no such cache is given the whole text again.
        self._cache = getattr(output, "cache", None)
        return NextLogits(output.logits[:, -1], {row: row for row in rows})


# The length limit is no guide to the size, since most answers end far short of it.
_GROWTH = 1.5


def growing_cache() -> Cache:
    """A key-value cache that is written in place. transformers' own copies all of itself for every token."""
    return Cache(layer_class_to_replicate=_GrowingLayer)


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
