"""A model's output layer, run apart from the rest so that no pass holds all of its logits."""

from collections.abc import Callable
from typing import Any, Literal

import torch

from verigrad.model.fast.lean_modules import product

Head = Callable[[torch.Tensor], torch.Tensor]
# An inseparable head does more to its logits than `head_of` knows. A linear one is frozen, and only multiplies.
HeadKind = Literal["inseparable", "separable", "linear"]
# Logits in one chunk. A GPU needs larger ones to be kept busy.
CHUNK_VALUES = {"cpu": 2**23, "cuda": 2**26}
# On a CPU, larger chunks than have both of these are little quicker, and several copies of one are alive at once.
_ENOUGH_ROWS, _ENOUGH_VALUES = 32, 2**20


def rows_in_a_chunk(device: torch.device, vocabulary: int) -> int:
    most = max(1, CHUNK_VALUES[device.type] // vocabulary)
    return min(most, max(_ENOUGH_ROWS, _ENOUGH_VALUES // vocabulary)) if device.type == "cpu" else most


def head_of(model: Any) -> Head:
    """The output layer as a function. It keeps the weights that it has now, which may be stand-ins."""
    layer = model.get_output_embeddings()
    cap = _cap_of(model)
    held = {} if torch.is_grad_enabled() else {name: value.detach() for name, value in layer.named_parameters()}

    def head(states: torch.Tensor) -> torch.Tensor:
        logits = torch.func.functional_call(layer, held, states)
        return (logits / cap).tanh() * cap if cap else logits

    return head


@torch.no_grad()
def kind_of_head(model: Any) -> HeadKind:
    layer = model.get_output_embeddings()
    if layer is None:
        return "inseparable"
    read: list[torch.Tensor] = []
    with layer.register_forward_pre_hook(lambda _, given: read.append(given[0])):
        expected = model(input_ids=torch.tensor([[5, 6, 7]], device=model.device), use_cache=False).logits
    if len(read) != 1 or not _agree(head_of(model)(read[0]), expected):
        return "inseparable"
    is_frozen = type(layer) is torch.nn.Linear and not any(each.requires_grad for each in layer.parameters())
    # In less precision, the fused gradient would be a difference of two rounded numbers that are nearly equal.
    is_fusible = is_frozen and layer.weight.dtype == torch.float32 and not _cap_of(model)
    return "linear" if is_fusible and _agree(layer.forward(read[0]), expected) else "separable"


def _cap_of(model: Any) -> float | None:
    return getattr(model.config.get_text_config(), "final_logit_softcapping", None)


def _agree(found: torch.Tensor, expected: torch.Tensor) -> bool:
    return found.shape == expected.shape and torch.allclose(found.float(), expected.float(), rtol=1e-5, atol=1e-6)


# Of a chunk's values. Slices of the vocabulary keep every state in each product, so they can be small and still quick.
_SLICE_SHARE = 1 / 8


def fused_logprobs(
    states: torch.Tensor, layer: torch.nn.Linear, predictors: torch.Tensor, tokens: torch.Tensor, temperature: float
) -> torch.Tensor:
    """Log-probabilities of [M] tokens from [N, H] states, through a frozen linear layer and with no logits kept.

    `predictors` has each token's row among the states. The gradient in a state is the token's row of the weights less
    the mean row under the distribution, so the forward pass takes that mean and the backward pass needs no more.
    """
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
        has_gradient = context.needs_input_grad[0]
        picked = states.new_zeros(len(tokens))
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
            shrinking = (earlier - peaks).exp()
            shares = logits.sub_(peaks).exp_()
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
