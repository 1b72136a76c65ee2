"""Products with frozen float32 weights on a CPU, in the form that is quickest there."""

import os
import weakref
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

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


def replace_forward(module: torch.nn.Module, forward: Callable[..., Any]) -> None:
    """Have a module run `forward`, which is given it first. It is held weakly, so that a dropped model is freed."""
    module.forward = partial(forward, weakref.proxy(module))
