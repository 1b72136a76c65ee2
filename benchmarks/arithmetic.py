"""The operations of a model's matrix products, and how many of them this machine does in a second."""

import time
from typing import Any

import torch

from verigrad.model.fast.compiled import CompiledSteps
from verigrad.model.fast.lean_modules import product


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
        # Compiled steps do not go through the model.
        run = CompiledSteps.run

        def counted(*arguments: Any) -> torch.Tensor:
            logits = run(*arguments)
            self.total += 2 * len(logits) * sum(self._weights)
            return logits

        CompiledSteps.run = counted  # type: ignore[method-assign,assignment]

    def _count(self, _: Any, __: Any, inputs: dict[str, Any]) -> None:
        tokens = inputs["input_ids"].numel()
        predicted = len(inputs["logits_to_keep"]) if torch.is_tensor(inputs.get("logits_to_keep")) else tokens
        # Frozen weights have no gradient, so the backward pass is one more product and not two.
        passes = 2 if torch.is_grad_enabled() else 1
        self.total += 2 * passes * (tokens * self._weights[0] + predicted * self._weights[1])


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
