"""Token sequences stored once per shared prefix.

Solved examples, a group's prompt and equal beginnings of completions are all prefixes. Laid out as one
row, with each token attending to its ancestors, the tree gives every sequence the activations that it
would have alone.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from verigrad.model.fast.tree_attention import TreeMask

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
