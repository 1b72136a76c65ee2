"""The operations of a model's matrix products, and how many of them this machine does in a second."""

import time
from typing import Any

import torch

from verigrad.model.fast.compiled import CompiledModel
from verigrad.model.fast.lean_modules import product
from verigrad.model.policy import Policy


def weight_counts(model: Any) -> tuple[int, int]:
    """In the layers' frozen products, and in the output layer."""
    linear = (each for each in model.modules() if isinstance(each, torch.nn.Linear) and not each.weight.requires_grad)
    head = model.get_output_embeddings().weight.numel()
    return sum(each.weight.numel() for each in linear) - head, head


class OperationCounter:
    """Counts the fast path's passes as they are made. Attention, and work that is done twice, are left out."""

    def __init__(self, model: Any) -> None:
        self.total, self._weights = 0, weight_counts(model)
        model.register_forward_pre_hook(self._count, with_kwargs=True)
        # Compiled passes do not go through the model.
        forward, predict, predictions = CompiledModel.forward, CompiledModel.predict, Policy.predict

        def counted_forward(own: CompiledModel, rows: Any, embeddings: torch.Tensor, *, keeps: bool = False) -> Any:
            self.total += 2 * (1 + keeps) * len(embeddings) * self._weights[0]
            return forward(own, rows, embeddings, keeps=keeps)

        def counted_predict(own: CompiledModel, states: torch.Tensor, logits: torch.Tensor) -> None:
            self.total += 2 * len(states) * self._weights[1]
            predict(own, states, logits)

        def counted_predictions(policy: Policy, rows: Any) -> Any:
            found = predictions(policy, rows)
            self.total += 2 * (1 + torch.is_grad_enabled()) * len(found.states) * self._weights[1]
            return found

        CompiledModel.forward, CompiledModel.predict = counted_forward, counted_predict  # type: ignore[method-assign,assignment]
        Policy.predict = counted_predictions  # type: ignore[method-assign,assignment]

    def _count(self, _: Any, __: Any, inputs: dict[str, Any]) -> None:
        # Frozen weights have no gradient, so the backward pass is one more product and not two.
        self.total += 2 * (1 + torch.is_grad_enabled()) * inputs["input_ids"].numel() * self._weights[0]
        if torch.is_inference_mode_enabled():
            self.total += 2 * len(inputs["logits_to_keep"]) * self._weights[1]


@torch.no_grad()
def peak_operations_a_second() -> float:
    """The best that any large float32 product reaches, by torch's way or by ours."""
    best = 0.0
    for size in (768, 1536):
        left, right = torch.randn(2, size, size)
        for turn in range(16):
            started = time.perf_counter()
            product(left, right) if turn % 2 else left.mm(right)
            best = max(best, 2 * size**3 / (time.perf_counter() - started))
    return best
