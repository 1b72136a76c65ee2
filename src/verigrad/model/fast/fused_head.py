"""Tokens' log-probabilities through a frozen linear output layer, with no logits kept or computed twice.

The gradient of a log-probability in the state is the token's row of the weights less the mean row under the
distribution. So the forward pass takes that mean while it has the probabilities, and the backward pass needs no more.

Shapes: M tokens, N states, H their width.
"""

from typing import Any

import torch

from verigrad.model.fast.linear import product
from verigrad.model.head import CHUNK_VALUES

# Of a chunk's values. Slices of the vocabulary keep every state in each product, so they can be small and still quick.
_SLICE_SHARE = 1 / 8


def fused_logprobs(
    states: torch.Tensor, layer: torch.nn.Linear, predictors: torch.Tensor, tokens: torch.Tensor, temperature: float
) -> torch.Tensor:
    """[M], from [N, H] states. `predictors` has each token's row among them."""
    return _FusedLogprobs.apply(states / temperature, layer, predictors, tokens, temperature)


class _FusedLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        states: torch.Tensor,
        layer: torch.nn.Linear,
        predictors: torch.Tensor,
        tokens: torch.Tensor,
        temperature: float,
    ) -> torch.Tensor:
        has_gradient, picked = context.needs_input_grad[0], states.new_zeros(len(tokens))
        # The sums are of exp(logit - peak), and are scaled down whenever a slice raises the peak.
        peaks, masses = states.new_full((len(states), 1), -torch.inf), states.new_zeros(len(states), 1)
        weighted_rows = torch.zeros_like(states)
        width = max(1, int(CHUNK_VALUES[states.device.type] * _SLICE_SHARE) // len(states))
        for first in range(0, len(layer.weight), width):
            rows = layer.weight[first : first + width]
            bias = None if layer.bias is None else layer.bias[first : first + width] / temperature
            logits = product(states, rows, bias)
            # A token's own slice is the last that starts at or before it.
            picked = torch.where(tokens < first, picked, logits[predictors, (tokens - first).clamp(0, len(rows) - 1)])
            earlier, peaks = peaks, torch.maximum(peaks, logits.amax(-1, keepdim=True))
            shrinking, shares = (earlier - peaks).exp(), logits.sub_(peaks).exp_()
            masses = masses * shrinking + shares.sum(-1, keepdim=True)
            if has_gradient:
                weighted_rows.mul_(shrinking).add_(product(shares, rows.T))
        if has_gradient:
            context.save_for_backward(layer.weight[tokens] - (weighted_rows / masses)[predictors], predictors)
            context.shape = states.shape
        return picked - peaks[predictors, 0] - masses.log()[predictors, 0]

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        slopes, predictors = context.saved_tensors
        return slopes.new_zeros(context.shape).index_add_(0, predictors, gradient[:, None] * slopes), *[None] * 4
