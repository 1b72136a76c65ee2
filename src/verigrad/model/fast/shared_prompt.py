"""Run a prompt once for a group whose answers need several micro-batches.

Each micro-batch attends to the prompt's keys and values, and leaves its gradient in them. One backward pass then takes
the sum through the prompt, so the weights get the gradient that they would have.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from transformers import DynamicCache

from verigrad.model.fast.attention import layout_of, model_inputs
from verigrad.model.fast.compiled_tree import run_tree
from verigrad.model.fast.prefix_tree import Chain


class SharedPrompt:
    def __init__(self, model: Any, prompt: Sequence[int], *, compiled: bool) -> None:
        self._model, self.prompt, self._is_compiled = model, tuple(prompt), compiled
        # The last token predicts each answer's first, so every micro-batch runs that one.
        self.length = len(prompt) - 1

    @cached_property
    def _states(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """The keys and values, with their graph and without."""
        return [(each, each.detach().requires_grad_(each.requires_grad)) for each in self._run()]

    def _run(self) -> list[torch.Tensor]:
        """Each layer's keys and then its values, or all of them in one tensor from the C."""
        model, tokens, chains = self._model, self.prompt[:-1], [Chain(np.arange(self.length), self.length)]
        if self._is_compiled:
            return [run_tree(model, tokens, range(self.length), chains)[1]]
        cache, layout = DynamicCache(), layout_of(chains, model.device)
        model(**model_inputs(model, tokens, range(self.length), layout, []), cache=cache, use_cache=True)
        layers: list[Any] = cache.layers
        return [each for layer in layers for each in (layer.keys, layer.values)]

    def past(self) -> torch.Tensor:
        """What a compiled pass takes in place of a cache."""
        return self._states[0][1]

    def cache(self) -> DynamicCache:
        """A new one, for one pass."""
        cache, detached = DynamicCache(), [each for _, each in self._states]
        for number, (keys, values) in enumerate(zip(detached[::2], detached[1::2], strict=True)):
            cache.update(keys, values, number)
        return cache

    def backward(self) -> None:
        reached = [(states, end.grad) for states, end in vars(self).pop("_states", ()) if end.grad is not None]
        if reached:
            torch.autograd.backward([states for states, _ in reached], [gradient for _, gradient in reached])
