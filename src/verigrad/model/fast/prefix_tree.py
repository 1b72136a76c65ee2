"""Token sequences stored once per shared prefix, and the chains in which attention sees them."""

import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

_NO_STEM = np.zeros(0, dtype=np.int64)
_STRETCH = 128


class Chain(NamedTuple):
    """Consecutive tokens of one sequence. Each attends to itself and to all that is before it on the path."""

    # Where the keys lie, from the sequence's first token to the chain's last.
    path: np.ndarray
    # How many tokens at the end of the path are the chain's own.
    queries: int


class PrefixTree:
    """Nodes are numbered as they are made, so those that a sequence adds are side by side."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.positions: list[int] = []
        self._chains: list[Chain] = []
        self._children: dict[tuple[int | None, int], int] = {}

    def __len__(self) -> int:
        return len(self.tokens)

    def add(self, tokens: Iterable[int], stem: np.ndarray = _NO_STEM) -> list[int]:
        """The nodes of a sequence, made where they are missing.

        It may go on from a `stem` of tokens that are not in the tree. The caller gives those negative numbers.
        """
        path, known = [], len(self)
        node = int(stem[-1]) if len(stem) else None
        for position, token in enumerate(tokens, len(stem)):
            node = self._children.setdefault((node, token), len(self.tokens))
            if node == len(self.tokens):
                self.tokens.append(token)
                self.positions.append(position)
            path.append(node)
        if len(self) > known:
            self._chains.append(Chain(np.concatenate([stem, path]), len(self) - known))
        return path

    def chains(self, start: int, stop: int) -> list[Chain]:
        """The chains whose queries are the nodes from `start` to `stop`, in order."""
        found = []
        for path, queries in self._chains:
            end = int(path[-1]) + 1
            first, last = max(start, end - queries), min(stop, end)
            if first < last:
                found.append(Chain(path[: len(path) - (end - last)], last - first))
        return found


def addresses_of(chains: Iterable[Chain]) -> list[int]:
    """For each query, where its path lies in memory."""
    return [address for path, queries in chains for address in [path.ctypes.data] * queries]


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """How many leading tokens two sequences have in common."""
    start, stop = 0, min(len(first), len(second))
    # Whole stretches compare many times quicker than their tokens do one by one.
    while start + _STRETCH < stop and first[start : start + _STRETCH] == second[start : start + _STRETCH]:
        start += _STRETCH
    differences = itertools.compress(itertools.count(start), map(operator.ne, first[start:], second[start:]))
    return next(differences, stop)
