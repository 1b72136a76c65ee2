"""Read prompts and decode in C."""

from collections.abc import Sequence
from typing import Any

import torch

from verigrad.model.fast.compiled import CompiledModel, Rows, free_spare_memory, library, zeros

# In one pass through the layers, and in one through the output layer, whose logits would not stay in the cache.
_ROWS, _PREDICTED_ROWS = 192, 48
# Packing the weights costs about as much as it saves in so many steps of few rows.
_STEPS_BEFORE_PACKING = 16


class CompiledSteps:
    """Runs new tokens through the model, and keeps their keys and values in the slots that the caller gives them."""

    def __init__(self, model: Any) -> None:
        free_spare_memory()
        self._model = CompiledModel(model)
        self._stores = [zeros(*self._model.store_shape(0)) for _ in self._model.backbone.layers]
        self._steps_of_few_rows = 0

    def run(
        self, tokens: Sequence[int], positions: Sequence[int], paths: Sequence[int], wanted: Sequence[int], slots: int
    ) -> torch.Tensor:
        """The logits after the `wanted` ones of these tokens. `paths` are as for `Rows`, among so many `slots`."""
        model = self._model
        if len(tokens) <= library().few_rows():
            self._steps_of_few_rows += 1
            if self._steps_of_few_rows == _STEPS_BEFORE_PACKING:
                model.pack()
        if slots > self._stores[0].shape[2]:
            self._enlarge(slots)
        outputs = []
        for part in (slice(first, first + _ROWS) for first in range(0, len(tokens), _ROWS)):
            embeddings = model.backbone.embed_tokens(torch.tensor(tokens[part]))
            outputs.append(model.forward(Rows(model, positions[part], paths[part]), embeddings)[0])
        states = torch.cat(outputs)[list(wanted)]
        logits = states.new_empty(len(states), model.described.head.base.outputs)
        for first in range(0, len(states), _PREDICTED_ROWS):
            model.predict(states[first : first + _PREDICTED_ROWS], logits[first : first + _PREDICTED_ROWS])
        return logits

    def _enlarge(self, slots: int) -> None:
        for number, filled in enumerate(self._stores):
            self._stores[number] = zeros(*self._model.store_shape(slots))
            self._stores[number][:, :, : filled.shape[2]] = filled
        self._model.use_stores(self._stores)
