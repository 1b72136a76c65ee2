"""Run a model one token at a time, by the fast path or the plain one. The caller numbers the rows."""

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from inspect import signature
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from transformers import Cache

from verigrad.model.fast.attention import layout_of, model_inputs
from verigrad.model.fast.compiled_steps import CompiledSteps
from verigrad.model.fast.kv_cache import SlotCache
from verigrad.model.fast.prefix_cache import PrefixCache
from verigrad.model.fast.prefix_tree import Chain, PrefixTree, addresses_of, shared_length
from verigrad.model.tensors import on_device

# Prompts go through in chunks, which bounds their activations.
_PREFILL_TOKENS = {"cpu": 512, "cuda": 8192}
_PLAIN_PREFILL_TOKENS = {"cpu": 8192, "cuda": 2**15}

Texts = Mapping[int, Sequence[int]]
# What a model's own cache and mask have been shown to allow: rows of any lengths, rows of one length, or no cache.
PlainBatching = Literal["padded", "equal", "uncached"]


class NextLogits(NamedTuple):
    # [N, V]. Rows with the same text so far may share one of the N.
    logits: torch.Tensor
    index_of_row: dict[int, int]


class TreeDecoder:
    """Rows join and leave at any step, and what they have in common is computed and kept once."""

    takes_latecomers = True

    def __init__(self, model: Any, budget: int, *, compiled: bool = False) -> None:
        self._model = model
        self._compiled = CompiledSteps(model) if compiled else None
        self._slots = SlotCache(model.device, budget)
        self.kept = PrefixCache(self._slots, budget)

    @property
    def tokens(self) -> int:
        """How many the running rows hold."""
        return len(self._slots)

    def costs(self, texts: Iterable[Sequence[int]]) -> Iterator[float]:
        """How many more they would hold for each of these texts, if it joined after those before it."""
        for before, text in itertools.pairwise(itertools.chain([()], texts)):
            yield 0 if text == before else len(text) - shared_length(text, before)

    def add(self, texts: Texts) -> NextLogits:
        """Begin these rows, and give their logits. What a kept row has of their beginnings is not computed."""
        tree, device = PrefixTree(), self._model.device
        rows_of_text: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for row, text in texts.items():
            rows_of_text[tuple(text)].append(row)
        stems: dict[int, np.ndarray] = {}
        nodes: dict[int, list[int]] = {}
        for text, rows in rows_of_text.items():
            stem = self.kept.stem_of(text)
            stems |= dict.fromkeys(rows, stem)
            # In the tree, a kept slot goes by its complement, which is negative.
            nodes |= dict.fromkeys(rows, tree.add(text[len(stem) :], ~stem))
        self._slots.begin(texts)
        # First, so that making room frees none of them.
        self._slots.append(stems)
        slots = np.array(self._take(len(tree)))
        self._slots.append({row: slots[own] for row, own in nodes.items()})
        ends, chunks = sorted({own[-1] for own in nodes.values()}), []
        # The C makes its own chunks, and reads the output layer once for all of them.
        size = len(tree) if self._compiled else _PREFILL_TOKENS[device.type]
        for start in range(0, len(tree), size):
            stop = start + size
            chains = [
                Chain(np.where(path < 0, ~path, slots[path.clip(0)]), queries)
                for path, queries in tree.chains(start, stop)
            ]
            new = tree.tokens[start:stop], tree.positions[start:stop]
            wanted = [node - start for node in ends if start <= node < stop]
            if self._compiled:
                chunks.append(self._compiled.run(*new, addresses_of(chains), wanted, self._slots.capacity))
            else:
                layout = layout_of(chains, device, are_apart=any(map(len, stems.values())))
                chunks.append(self._run(model_inputs(self._model, *new, layout, wanted), slots[start:stop].tolist()))
        index_of_node = {node: index for index, node in enumerate(ends)}
        index_of_row = {row: index_of_node[nodes[row][-1]] for row in texts}
        return NextLogits(torch.cat(chunks) if len(chunks) > 1 else chunks[0], index_of_row)

    def advance(self, token_of_row: Mapping[int, int]) -> NextLogits:
        """Extend every row by a token."""
        paths = self._slots.paths
        first_to_take: dict[tuple[int, int], int] = {}
        twin = {row: first_to_take.setdefault((paths[row][-1], token), row) for row, token in token_of_row.items()}
        rows = list(first_to_take.values())
        index, slots = {row: number for number, row in enumerate(rows)}, self._take(len(rows))
        tokens, positions = [token_of_row[row] for row in rows], [len(paths[row]) for row in rows]
        self._slots.extend({row: slots[index[first]] for row, first in twin.items()})
        if self._compiled:
            addresses = [paths[row].buffer_info()[0] for row in rows]
            logits = self._compiled.run(tokens, positions, addresses, range(len(rows)), self._slots.capacity)
        else:
            layout = self._slots.layout_of(rows)
            logits = self._run(model_inputs(self._model, tokens, positions, layout, range(len(rows))), slots)
        return NextLogits(logits, {row: index[first] for row, first in twin.items()})

    def drop(self, rows: Collection[int]) -> None:
        self._slots.drop(rows)

    def _take(self, count: int) -> list[int]:
        self.kept.make_room(count)
        return self._slots.take(count)

    def _run(self, inputs: dict[str, Any], slots: Sequence[int]) -> torch.Tensor:
        self._slots.write_to(slots)
        return self._model(**inputs, cache=self._slots.cache, use_cache=True).logits[0]


class PlainDecoder:
    """Decodes an ordinary batch, padded on the left, with the model's own cache. Rows leave it, but none joins late."""

    takes_latecomers = False
    # It keeps nothing of a finished row.
    kept = None

    def __init__(self, model: Any, batching: PlainBatching, padding: int = 5) -> None:
        self._model, self._batching, self._padding = model, batching, padding
        self._known = signature(
            (model.get_base_model() if hasattr(model, "get_base_model") else model).forward
        ).parameters
        self._rows: list[int] = []
        # [rows, tokens]. With a cache, only the mask grows.
        self._ids = self._mask = torch.empty(0, 0)
        self._cache: Cache | None = None

    @property
    def tokens(self) -> int:
        return len(self._rows) * self._mask.shape[1]

    def costs(self, texts: Iterable[Sequence[int]]) -> Iterator[float]:
        longest = distinct = 0
        for joined, (before, text) in enumerate(itertools.pairwise(itertools.chain([()], texts))):
            distinct += text is not before
            width = max(longest, len(text))
            is_uneven = self._batching != "padded" and len(text) != longest
            # The prompts go through in one pass, since not every recurrent layer can take them in chunks.
            is_too_much = distinct * width > _PLAIN_PREFILL_TOKENS[self._model.device.type]
            yield math.inf if joined and (is_uneven or is_too_much) else (joined + 1) * width - joined * longest
            longest = width

    def add(self, texts: Texts) -> NextLogits:
        distinct = {text: index for index, text in enumerate(dict.fromkeys(map(tuple, texts.values())))}
        longest, device = max(map(len, distinct)), self._model.device
        self._ids = on_device([[self._padding] * (longest - len(text)) + list(text) for text in distinct], device)
        self._mask = on_device([[0] * (longest - len(text)) + [1] * len(text) for text in distinct], device)
        self._cache, self._rows = None, list(texts)
        logits, index_of_row = self._run(), {row: distinct[tuple(text)] for row, text in texts.items()}
        self._keep(list(index_of_row.values()))
        return NextLogits(logits, index_of_row)

    def advance(self, token_of_row: Mapping[int, int]) -> NextLogits:
        column = on_device([[token_of_row[row]] for row in self._rows], self._model.device)
        self._ids = torch.cat([self._ids, column], dim=1) if self._cache is None else column
        self._mask = torch.cat([self._mask, torch.ones_like(column)], dim=1)
        return NextLogits(self._run(), {row: index for index, row in enumerate(self._rows)})

    def drop(self, rows: Collection[int]) -> None:
        if rows:
            kept = [index for index, row in enumerate(self._rows) if row not in rows]
            self._rows = [self._rows[index] for index in kept]
            self._keep(kept)

    def _keep(self, indices: list[int]) -> None:
        index: Any = on_device(indices, self._model.device)
        self._ids, self._mask = self._ids[index], self._mask[index]
        if self._cache is not None:
            self._cache.reorder_cache(index)

    def _run(self) -> torch.Tensor:
        inputs: dict[str, Any] = {"logits_to_keep": 1}
        if self._batching == "padded":
            positions = (self._mask.cumsum(-1) - 1).clamp(min=0)
            inputs |= {"attention_mask": self._mask, "position_ids": positions[:, -self._ids.shape[1] :]}
        inputs = {name: value for name, value in inputs.items() if name in self._known}
        if self._cache is not None:
            inputs["cache"] = self._cache
        output = self._model(input_ids=self._ids, use_cache=self._batching != "uncached", **inputs)
        # A model that returns no such cache is given the whole text again.
        cache = getattr(output, "cache", None)
        self._cache = cache if isinstance(cache, Cache) else None
        return output.logits[:, -1]
