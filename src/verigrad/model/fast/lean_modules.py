"""Gated MLPs, norms and LoRA layers that compute what they did, in fewer steps and with fewer tensors."""

from contextlib import suppress
from typing import Any

import torch
from peft.tuners import lora
from torch.nn.functional import linear, silu

from verigrad.model.fast.linear import replace_forward


@torch.no_grad()
def use_lean_gates(model: Any) -> None:
    """Replace each gated MLP's forward pass, where a probe shows that the result is the same."""
    for module in model.modules():
        layers: list[Any] = [getattr(module, name, None) for name in ("gate_proj", "up_proj", "down_proj")]
        if all(isinstance(each, torch.nn.Linear) for each in layers):
            # The large one would meet any limit that the module puts on its values.
            sizes = torch.tensor([[[1], [1e3]]], dtype=model.dtype, device=model.device)
            probe = torch.arange(layers[0].in_features).sin().to(sizes) * sizes
            with suppress(TypeError, RuntimeError):
                if torch.equal(module(probe), _gated(module, probe)):
                    replace_forward(module, _gated)


def _gated(module: Any, inputs: torch.Tensor) -> torch.Tensor:
    gate, values = module.gate_proj(inputs), module.up_proj(inputs)
    return module.down_proj(_Gate.apply(gate, values) if torch.is_grad_enabled() else silu(gate).mul_(values))


class _Gate(torch.autograd.Function):
    """Keeps two wide activations for the backward pass, where autograd would keep three."""

    @staticmethod
    def forward(context: Any, gate: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        context.save_for_backward(gate, values)
        return silu(gate).mul_(values)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        gate, values = context.saved_tensors
        return torch.ops.aten.silu_backward(gradient * values, gate), silu(gate).mul_(gradient)


@torch.no_grad()
def use_lean_norms(model: Any) -> None:
    """Replace each float32 RMS norm's forward pass, where a probe shows that the result is the same."""
    for module in model.modules():
        is_named_so = type(module).__name__.endswith("RMSNorm") and hasattr(module, "variance_epsilon")
        weight = getattr(module, "weight", None)
        if is_named_so and isinstance(weight, torch.Tensor) and weight.dtype == torch.float32:
            probe = torch.arange(weight.numel()).sin().to(weight).view(1, 1, -1)
            if weight.ndim == 1 and torch.allclose(module(probe), _normed(module, probe), rtol=1e-5):
                replace_forward(module, _normed)


def _normed(module: Any, inputs: torch.Tensor) -> torch.Tensor:
    weight, epsilon = module.weight, module.variance_epsilon
    if inputs.dtype != torch.float32 or (weight.requires_grad and torch.is_grad_enabled()):
        return module.__class__.forward(module, inputs)
    if torch.is_grad_enabled():
        return _Norm.apply(inputs, weight, epsilon)
    return (inputs * _inverse_size(inputs, epsilon)).mul_(weight)


def _inverse_size(inputs: torch.Tensor, epsilon: float) -> torch.Tensor:
    lengths = torch.linalg.vector_norm(inputs, dim=-1, keepdim=True)
    return lengths.square_().div_(inputs.shape[-1]).add_(epsilon).rsqrt_()


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: torch.Tensor, weight: torch.Tensor, epsilon: float) -> torch.Tensor:
        inverse = _inverse_size(inputs, epsilon)
        context.save_for_backward(inputs, weight, inverse)
        return (inputs * inverse).mul_(weight)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        inputs, weight, inverse = context.saved_tensors
        weighted = gradient * weight
        along = (weighted * inputs).mean(-1, keepdim=True) * inverse.square()
        return weighted.addcmul_(inputs, along, value=-1).mul_(inverse), None, None


def use_lean_adapters(model: Any) -> None:
    """Replace the forward pass of the LoRA layers that `make_policy` adds, which have no dropout, bias or variant."""
    for layer in model.modules():
        if type(layer) is lora.Linear:
            replace_forward(layer, _adapted)


def _adapted(layer: Any, inputs: torch.Tensor) -> torch.Tensor:
    down, up = layer.lora_A["default"], layer.lora_B["default"]
    is_as_made = layer.active_adapters == ["default"] and not (layer.disable_adapters or layer.merged)
    if not is_as_made or inputs.dtype != down.weight.dtype:
        return lora.Linear.forward(layer, inputs)
    outputs, narrow = layer.base_layer(inputs), linear(inputs, down.weight)
    both = outputs.flatten(0, -2).addmm(narrow.flatten(0, -2), up.weight.T, alpha=layer.scaling["default"])
    return both.view(outputs.shape)
