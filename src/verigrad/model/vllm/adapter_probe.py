"""Prove that a server applies an adapter. vLLM loads one whose keys match none of its layers, and says nothing.

A new adapter changes nothing, so sampled answers would show that only after many rounds, or never.
"""

from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import NamedTuple

import torch

from verigrad.model.policy import Policy
from verigrad.types import Weights
from verigrad.util.errors import RunError

# What an adapter adds to a layer's output, roughly, against the size of its input. The smallest that shows is used,
# since a model that has been wrecked magnifies its rounding errors.
_SIZES = (0.03, 0.1, 0.3, 1.0, 3.0)
# In nats a token. bfloat16's rounding is a few hundredths.
_CLEAR_EFFECT = 0.5
# Of the adapter's effect: how far apart two models may be, and still count as the same.
_TOLERANCE = 0.3


def growing_adapters(policy: Policy) -> Iterator[Weights]:
    """Random adapters that change every adapted layer, each larger than the last."""
    return (random_adapter(policy, size) for size in _SIZES)


def random_adapter(policy: Policy, size: float) -> Weights:
    """With a size of 0, the policy is the base model."""
    generator, lora = torch.Generator().manual_seed(0), policy.model.peft_config["default"]
    weights = {}
    for name, value in policy.initial_weights.items():
        scale = size * lora.r / lora.lora_alpha if ".lora_B." in name else 1.0
        weights[name] = (torch.randn(value.shape, generator=generator) * scale / value.shape[-1] ** 0.5).to(
            value.device
        )
    return weights


class AdapterProbe(NamedTuple):
    """Log-probabilities of what a server sampled under an adapter: its own, and the trainer's with it and without."""

    url: str
    served: Sequence[float]
    adapted: Sequence[float]
    base: Sequence[float]

    @property
    def is_clear(self) -> bool:
        return _gap(self.adapted, self.base) >= _CLEAR_EFFECT

    def refuse_if_wrong(self, allowed_gap: float) -> None:
        effect = _gap(self.adapted, self.base)
        on_server, gap = _gap(self.served, self.base), _gap(self.served, self.adapted)
        if on_server < _TOLERANCE * effect:
            raise RunError(
                f"{self.url} ignores the adapter, and would sample from the base model: a test adapter that moves the "
                f"trainer's log-probabilities by {effect:.2g} a token moves the server's by {on_server:.2g}. vLLM has "
                "other names for this model's layers, or adapts none of them. Set sampler.name: local."
            )
        if not gap <= max(_TOLERANCE * effect, allowed_gap):
            raise RunError(
                f"{self.url} applies only part of the adapter, or has another base: a test adapter moves the trainer's "
                f"log-probabilities by {effect:.2g} a token, and the server's then differ from them by {gap:.2g}. A "
                "server must serve model.name at the same revision and precision, and adapt every layer in "
                "lora.targets. Or set sampler.name: local."
            )


def _gap(first: Sequence[float], second: Sequence[float]) -> float:
    return fmean(abs(one - other) for one, other in zip(first, second, strict=True))
