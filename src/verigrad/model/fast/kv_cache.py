"""The local sampler's key-value cache: a pool of slots, of which rows share some and give back all when they finish."""

from array import array
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import Cache, DynamicLayer

from verigrad.model.fast.attention import Layout
from verigrad.model.fast.masked_blocks import MaskedBlocks
from verigrad.model.fast.prefix_tree import Chain
from verigrad.model.tensors import additive_mask, on_device, padded_length

# The length limit is no guide to the size, since most answers end far short of it.
_GROWTH = 1.5
# The keys that attention copies out of the pool at once.
_MOST_KEYS = {"cpu": 2**14, "cuda": 2**17}


class SlotCache:
    """A slot holds one token's keys and values in every layer. A row's path is its tokens' slots, in order."""

    def __init__(self, device: torch.device, usual_size: int) -> None:
        """The pool grows past `usual_size` only as far as it must."""
        self._device, self._usual_size = device, usual_size
        self._free: list[int] = []
        # For each slot, how many running rows have it, and how many finished rows that are kept.
        self._users = np.zeros(0, dtype=np.int64)
        self._keepers = np.zeros(0, dtype=np.int64)
        self._in_use = 0
        self.paths: dict[int, array[int]] = {}
        # The paths again, on the device, so that a step sends it only what is new. Each row has a line.
        self._table = torch.zeros(0, 0, dtype=torch.long, device=device)
        self._lines: dict[int, int] = {}
        self._next = _NextWrite()
        self.cache: Any = Cache(layer_class_to_replicate=partial(_PooledLayer, self._next))  # type: ignore[arg-type]

    def __len__(self) -> int:
        """The slots of running rows."""
        return self._in_use

    @property
    def capacity(self) -> int:
        return len(self._users)

    @property
    def filled(self) -> int:
        """Those, and the slots that are only kept."""
        return len(self._users) - len(self._free)

    def take(self, count: int) -> list[int]:
        """Free slots, for the caller to put on paths."""
        if count > len(self._free):
            size, needed = len(self._users), self.filled + count
            grown = int(needed * _GROWTH)
            self._next.capacity = min(grown, self._usual_size) if needed <= self._usual_size else needed + needed // 8
            self._free = [*reversed(range(size, self._next.capacity)), *self._free]
            self._users = np.pad(self._users, (0, self._next.capacity - size))
            self._keepers = np.pad(self._keepers, (0, self._next.capacity - size))
        return [self._free.pop() for _ in range(count)]

    def begin(self, rows: Collection[int]) -> None:
        """Add rows, with empty paths."""
        self._make_room(len(self.paths) + len(rows), 0)
        unused = sorted(set(range(len(self._table))) - set(self._lines.values()))
        for line, row in zip(unused, rows, strict=False):
            self.paths[row], self._lines[row] = array("q"), line

    def append(self, slots_of_row: Mapping[int, np.ndarray]) -> None:
        """Put any number of slots on each row's path. Other rows may have them already."""
        self._make_room(len(self.paths), max(len(self.paths[row]) + len(own) for row, own in slots_of_row.items()))
        for row, slots in slots_of_row.items():
            if len(slots):
                start = len(self.paths[row])
                self._table[self._lines[row], start : start + len(slots)] = on_device(slots, self._device)
                self.paths[row].frombytes(slots.tobytes())
                self._in_use += int(np.count_nonzero(self._users[slots] == 0))
                self._users[slots] += 1

    def extend(self, slot_of_row: dict[int, int]) -> None:
        """Put one new slot on each row's path."""
        places = [(self._lines[row], len(self.paths[row]), slot) for row, slot in slot_of_row.items()]
        self._make_room(len(self.paths), max(position for _, position, _ in places) + 1)
        lines, positions, slots = on_device(places, self._device).T
        self._table[lines, positions] = slots
        for row, slot in slot_of_row.items():
            self.paths[row].append(slot)
            self._users[slot] += 1
        self._in_use += len(set(slot_of_row.values()))

    def drop(self, rows: Iterable[int]) -> None:
        for row in rows:
            del self._lines[row]
            path = np.array(self.paths.pop(row))
            self._users[path] -= 1
            self._in_use -= int(np.count_nonzero(self._users[path] == 0))
            self._free_unclaimed(path)

    def keep(self, row: int) -> np.ndarray:
        """A row's path, whose slots stay filled after it is dropped, until they are released."""
        path = np.array(self.paths[row])
        self._keepers[path] += 1
        return path

    def release(self, path: np.ndarray) -> None:
        self._keepers[path] -= 1
        self._free_unclaimed(path)

    def _free_unclaimed(self, path: np.ndarray) -> None:
        self._free += path[self._users[path] + self._keepers[path] == 0][::-1].tolist()

    def _make_room(self, rows: int, length: int) -> None:
        lines, columns = self._table.shape
        if rows > lines or length > columns:
            more_columns = int(length * _GROWTH) - columns if length > columns else 0
            self._table = torch.nn.functional.pad(self._table, (0, more_columns, 0, max(0, rows - lines)))

    def write_to(self, slots: Sequence[int]) -> None:
        """Say where the keys and values of the model's next pass go."""
        self._next.slots = on_device(slots, self._device)

    def layout_of(self, rows: Sequence[int]) -> Layout:
        """For a step whose queries are the last tokens of these rows."""
        lines, lengths = [self._lines[row] for row in rows], [len(self.paths[row]) for row in rows]
        # While most of a row is a shared prompt, a CPU does better to read that once for several rows.
        if self._device.type == "cpu" and 2 * len(self) <= sum(lengths):
            table = self._table.numpy()
            return MaskedBlocks([Chain(table[line, :length], 1) for line, length in zip(lines, lengths, strict=True)])
        return GatheredRows(self._table, lines, lengths)


class _NextWrite:
    """What the layers need to know of the pool. They do not hold the pool itself, so it is freed at once."""

    slots: torch.Tensor
    capacity = 0


class _PooledLayer(DynamicLayer):
    """Is written in place. transformers' own layer copies all of itself for every token."""

    keys: torch.Tensor
    values: torch.Tensor

    def __init__(self, next_write: _NextWrite) -> None:
        super().__init__()
        self._next = next_write

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *_: Any, **__: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        new = key_states.to(value_states.dtype), value_states
        if not self.is_initialized:
            self.keys, self.values = (states[:, :, :0] for states in new)
            self.is_initialized = True
        if self.keys.shape[2] < self._next.capacity:
            self.keys, self.values = (_enlarged(store, self._next.capacity) for store in (self.keys, self.values))
        for store, states in zip((self.keys, self.values), new, strict=True):
            store.index_copy_(2, self._next.slots, states)
        return self.keys, self.values


def _enlarged(filled: torch.Tensor, slots: int) -> torch.Tensor:
    store = filled.new_empty(*filled.shape[:2], slots, filled.shape[3])
    store[:, :, : filled.shape[2]] = filled
    return store


class GatheredRows:
    """One query a row, over a copy of the row's keys. The device works out their slots, so the host's work is flat."""

    def __init__(self, table: torch.Tensor, lines: Sequence[int], lengths: Sequence[int]) -> None:
        self._table, self._lengths = table, lengths
        self._rows = on_device([lines, lengths], table.device)[:, :, None]
        self._batches: dict[int | None, list[tuple[torch.Tensor, torch.Tensor]]] = {}

    def attend(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, window: int | None, scale: float | None
    ) -> torch.Tensor:
        if window not in self._batches:
            self._batches[window] = self._cut(window, query.dtype)
        batches = self._batches[window]
        # Heads that share their keys become more queries of one head.
        queries = query[0].transpose(0, 1).unflatten(1, (key.shape[1], -1)).split([len(slots) for slots, _ in batches])
        outputs = [
            scaled_dot_product_attention(
                own, key[0][:, slots].transpose(0, 1), value[0][:, slots].transpose(0, 1), attn_mask=mask, scale=scale
            )
            for own, (slots, mask) in zip(queries, batches, strict=True)
        ]
        return (torch.cat(outputs) if len(outputs) > 1 else outputs[0]).flatten(1, 2)[None]

    def _cut(self, window: int | None, dtype: torch.dtype) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Each batch's [rows, keys] slots, the newest first, and the mask that hides their padding."""
        device, batches, first = self._table.device, [], 0
        seen = [min(length, window or length) for length in self._lengths]
        while first < len(seen):
            width = padded_length(max(seen[first:]))
            stop = first + max(1, _MOST_KEYS[device.type] // width)
            lines, lengths = self._rows[:, first:stop]
            distances = torch.arange(width, device=device)
            hidden = distances >= (lengths.clamp(max=window) if window else lengths)
            mask = additive_mask(hidden, dtype)
            batches.append((self._table[lines, (lengths - 1 - distances).clamp(min=0)], mask[:, None, None]))
            first = stop
        return batches
