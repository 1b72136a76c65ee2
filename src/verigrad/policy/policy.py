"""One frozen base model, with a LoRA adapter as its only trained weights.

The reference policy, the averaged policy and the best checkpoint are other values for that adapter. They
are swapped in, never merged, so the base stays bit for bit as it was loaded.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from verigrad.policy.scoring import Exchange, Scores, score

Weights = dict[str, torch.Tensor]


class Policy:
    def __init__(self, model: Any, tokenizer: Any, *, fast: bool) -> None:
        # Training stays in evaluation mode too: dropout would make one completion score two ways.
        self.model = model.eval()
        self.tokenizer = tokenizer
        self.fast = fast
        self.parameters: dict[str, torch.nn.Parameter] = {
            name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad
        }
        self.initial_weights = self.weights()

    @property
    def end_token_ids(self) -> frozenset[int]:
        """The generation config may stop on tokens that the tokenizer does not name, and the other way round."""
        configured = getattr(self.model.generation_config, "eos_token_id", None)
        ids = [*(configured if isinstance(configured, list) else [configured]), self.tokenizer.eos_token_id]
        return frozenset(token for token in ids if token is not None)

    @property
    def context_length(self) -> int | None:
        return getattr(self.model.config.get_text_config(), "max_position_embeddings", None)

    def score(self, rows: Sequence[Exchange], temperature: float, *, entropy: bool = False) -> Scores:
        return score(self.model, rows, temperature, fast=self.fast, entropy=entropy)

    def weights(self) -> Weights:
        """A float32 copy of the adapter."""
        return {name: parameter.detach().to(torch.float32, copy=True) for name, parameter in self.parameters.items()}

    @torch.no_grad()
    def load_weights(self, weights: Weights) -> None:
        for name, parameter in self.parameters.items():
            parameter.copy_(weights[name])

    def start_from(self, weights: Weights) -> None:
        """These weights also become the reference of the KL penalty."""
        self.load_weights(weights)
        self.initial_weights = self.weights()

    @contextmanager
    def using(self, weights: Weights) -> Iterator[None]:
        """Stand in other adapter weights, leaving the trained ones and their gradients untouched."""
        trained = {name: parameter.data for name, parameter in self.parameters.items()}
        try:
            for name, parameter in self.parameters.items():
                parameter.data = weights[name].to(parameter)
            yield
        finally:
            for name, parameter in self.parameters.items():
                parameter.data = trained[name]
