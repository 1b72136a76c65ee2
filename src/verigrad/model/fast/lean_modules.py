"""Linear layers, gated MLPs, norms and LoRA layers that compute what they did, in fewer or quicker steps."""

import os
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from peft.tuners import lora
from torch.nn.functional import linear, silu

from verigrad.util.memory import return_free_memory

# A smaller product does not pay for the detour.
_LEAST_WEIGHTS = 2**16
# Both libraries repack the right operand on every call, so with few rows it pays to put the weights on the left.
_FEW_ROWS = 48

# oneDNN and torch's wrapper each keep the compiled code of 1,024 shapes, and nearly every pass has a new number of
# rows. That grows by hundreds of megabytes, while the layers of a pass share about a dozen.
for _name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_name, "24")


@cache
def is_faster_on_onednn() -> bool:
    """Whether this is an AMD processor with AVX-512, which MKL leaves idle.

    It goes by the kind of processor and never by a timing, so that one machine always rounds alike.
    """
    cpu = Path("/proc/cpuinfo")
    has_it = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    return has_it and torch.backends.cpu.get_cpu_capability() == "AVX512" and cpu.exists() and "AMD" in cpu.read_text()


def use_quick_products(model: Any) -> None:
    for layer in model.modules():
        if type(layer) is torch.nn.Linear and layer.weight.numel() >= _LEAST_WEIGHTS:
            replace_forward(layer, _forward)


def product(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """What a linear layer computes, but with no gradient."""
    if not _has_quick_form(inputs):
        return torch.nn.functional.linear(inputs, weight, bias)
    if inputs.numel() > _FEW_ROWS * inputs.shape[-1] or not weight.is_contiguous():
        return _by_library(inputs, weight, bias)
    outputs = _by_library(weight, inputs.reshape(-1, inputs.shape[-1]), None).T
    outputs = outputs.unflatten(0, inputs.shape[:-1]).contiguous()
    return outputs if bias is None else outputs.add_(bias)


def _has_quick_form(inputs: torch.Tensor) -> bool:
    return inputs.is_cpu and inputs.dtype == torch.float32 and inputs.numel() > 0 and torch.backends.mkl.is_available()


def _by_library(left: torch.Tensor, right: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    if is_faster_on_onednn():
        return torch.ops.mkldnn._linear_pointwise(left.contiguous(), right, bias, "none", [], "")
    return torch.nn.functional.linear(left, right, bias)


def _forward(layer: torch.nn.Linear, inputs: torch.Tensor) -> torch.Tensor:
    if not torch.is_grad_enabled():
        return product(inputs, layer.weight, layer.bias)
    if layer.weight.requires_grad or not _has_quick_form(inputs):
        return torch.nn.functional.linear(inputs, layer.weight, layer.bias)
    return _FrozenLinear.apply(inputs, layer.weight, layer.bias)


class _FrozenLinear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        context.save_for_backward(weight)
        # Not a view, which could not be changed in place afterwards.
        return product(inputs, weight, bias).detach()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return product(gradient, context.saved_tensors[0].T), None, None


def halve_frozen_weights(model: Any) -> None:
    """Keep a layer's frozen weights in bfloat16 where that changes none of them. Products stay in float32.

    Most models are published in bfloat16. This is for a model that runs in C, which widens weights as it goes. torch
    has to widen a whole matrix for each product.
    """
    for block in model.get_decoder().layers:
        for layer in block.modules():
            if type(layer) is torch.nn.Linear and not layer.weight.requires_grad and _fits_bfloat16(layer.weight):
                layer.weight.data = layer.weight.data.bfloat16()
                replace_forward(layer, _widened)
        # Or else the peak would have both copies of every block.
        return_free_memory()


def _fits_bfloat16(values: torch.Tensor) -> bool:
    """A bfloat16 is the upper half of its float32."""
    return not np.bitwise_or.reduce(values.numpy().view(np.uint32), axis=None) & 0xFFFF


def _widened(layer: torch.nn.Linear, inputs: torch.Tensor) -> torch.Tensor:
    if torch.is_grad_enabled():
        return linear(inputs, layer.weight.float(), layer.bias)
    return product(inputs, layer.weight.float(), layer.bias)


def replace_forward(module: torch.nn.Module, forward: Callable[..., Any]) -> None:
    """Have a module run `forward`, which is given it first. It is held weakly, so that a dropped model is freed."""
    module.forward = partial(forward, weakref.proxy(module))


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
    if not is_as_made:
        return lora.Linear.forward(layer, inputs)
    # Mixed precision: the adapter's weights stay in float32, and its products are made as the base's are.
    outputs = layer.base_layer(inputs)
    narrow = linear(inputs.to(outputs.dtype), down.weight.to(outputs.dtype))
    scale = layer.scaling["default"]
    both = outputs.flatten(0, -2).addmm(narrow.flatten(0, -2), up.weight.to(outputs.dtype).T, alpha=scale)
    return both.view(outputs.shape)
