"""Gated MLPs, norms and LoRA layers that compute what they did, in fewer steps and with fewer tensors."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from peft.tuners import lora
from torch.nn.functional import linear, silu


@torch.no_grad()
def use_lean_gates(model: Any) -> None:
    """Only where a probe shows that the module computes just this."""
    for module in model.modules():
        layers = [getattr(module, name, None) for name in ("gate_proj", "up_proj", "down_proj")]
        if isinstance(gate := layers[0], torch.nn.Linear) and all(isinstance(each, torch.nn.Linear) for each in layers):
            # The large one would meet any limit that the module puts on its values.
            sizes = torch.tensor([[[1], [1e3]]], dtype=model.dtype, device=model.device)
            probe = torch.arange(gate.in_features).sin().to(sizes) * sizes
            try:
                if torch.equal(module(probe), _gated(module, probe)):
                    module.forward = partial(_gated, module)
            except (TypeError, RuntimeError):
                continue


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
    """In float32, and only where a probe shows that the module computes just this."""
    for module in model.modules():
        is_named_so = type(module).__name__.endswith("RMSNorm") and hasattr(module, "variance_epsilon")
        if is_named_so and getattr(weight := getattr(module, "weight", None), "dtype", None) == torch.float32:
            assert weight is not None
            probe = torch.arange(weight.numel()).sin().to(weight).view(1, 1, -1)
            if weight.ndim == 1 and torch.allclose(module(probe), _normed(module, module.forward, probe), rtol=1e-5):
                module.forward = partial(_normed, module, module.forward)


def _normed(module: Any, plain: Callable[..., torch.Tensor], inputs: torch.Tensor) -> torch.Tensor:
    if not torch.is_grad_enabled():
        return (inputs * _inverse_size(inputs, module.variance_epsilon)).mul_(module.weight)
    return plain(inputs) if module.weight.requires_grad else _Norm.apply(inputs, module.weight, module.variance_epsilon)


def _inverse_size(inputs: torch.Tensor, epsilon: float) -> torch.Tensor:
    lengths = torch.linalg.vector_norm(inputs, dim=-1, keepdim=True)
    return lengths.square_().div_(inputs.shape[-1]).add_(epsilon).rsqrt_()


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: torch.Tensor, weight: torch.Tensor, epsilon: float) -> torch.Tensor:
        context.save_for_backward(inputs, weight, inverse := _inverse_size(inputs, epsilon))
        return (inputs * inverse).mul_(weight)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        inputs, weight, inverse = context.saved_tensors
        weighted = gradient * weight
        along = (weighted * inputs).mean(-1, keepdim=True) * inverse.square()
        return weighted.addcmul_(inputs, along, value=-1).mul_(inverse), None, None


def use_lean_adapters(model: Any) -> None:
    """For the adapter that `make_policy` adds, which has no dropout, bias or variant."""
    for layer in model.modules():
        if type(layer) is lora.Linear:
            down, up = layer.lora_A["default"], layer.lora_B["default"]
            layer.forward = partial(_adapted, layer, layer.forward, down, up)  # type: ignore[method-assign]


def _adapted(layer: Any, plain: Callable[..., torch.Tensor], down: Any, up: Any, inputs: torch.Tensor) -> torch.Tensor:
    if layer.disable_adapters or layer.merged or inputs.dtype != down.weight.dtype:
        return plain(inputs)
    outputs, narrow = layer.base_layer(inputs), linear(inputs, down.weight)
    both = outputs.flatten(0, -2).addmm(narrow.flatten(0, -2), up.weight.T, alpha=layer.scaling["default"])
    return both.view(outputs.shape)
