"""Train an adapter as if its layers' inputs were white.

A few directions hold nearly all of a layer's input, and hardly differ from task to task. Along them an update shifts
every answer alike, so the policy swings between guesses. Damping them leaves what tells tasks apart.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch

from verigrad.model.logprobs import predict
from verigrad.model.micro_batches import micro_batches
from verigrad.model.policy import Policy
from verigrad.types import Exchange

_DIRECTIONS = 32
_MOST_TOKENS = 1024
# Few or repeated tokens show too few directions, and the unseen ones must not be blown up.
_MOST_GAIN = 4.0


class Whitening(NamedTuple):
    """The symmetric matrix `gain * (I - directions @ directions.T)`."""

    directions: torch.Tensor
    gain: torch.Tensor

    def __call__(self, rows: torch.Tensor) -> torch.Tensor:
        return self.gain * (rows - rows @ self.directions @ self.directions.T)


def whitening_of(inputs: torch.Tensor) -> Whitening:
    """Brings the strongest directions of [tokens, width] inputs down to the next one, and keeps their total size."""
    tokens = inputs[:: -(-len(inputs) // _MOST_TOKENS)].float().cpu()
    # A text's first token is hundreds of times the size of the others.
    tokens = tokens.renorm(2, 0, tokens.norm(dim=1).quantile(0.9).item())
    count = max(1, min(_DIRECTIONS, min(tokens.shape) // 4))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        _, sizes, directions = torch.svd_lowrank(tokens, min(2 * count, *tokens.shape))
    sizes, total = sizes[:count], tokens.square().sum()
    floor = torch.maximum(sizes[-1], sizes[0] / 32)
    kept = (floor / sizes).nan_to_num(1).clamp(max=1)
    left = total - (sizes.square() * (1 - kept.square())).sum()
    gain = (total / left).sqrt().nan_to_num(1).clamp(max=_MOST_GAIN)
    return Whitening((directions[:, :count] * (1 - kept).sqrt()).to(inputs.device), gain.to(inputs.device))


@torch.no_grad()
def measure_inputs(policy: Policy, rows: Sequence[Exchange]) -> dict[str, Whitening]:
    """By the name of each adapter's first matrix, from one pass over some of the rows."""
    # Not the micro-batch's budget, which may change on resume and must not change what is learned.
    while len(micro_batches(rows, _MOST_TOKENS, shared_prefixes=policy.fast)) > 1:
        rows = rows[::2]
    found: dict[str, Whitening] = {}
    latest: tuple[torch.Tensor, Whitening] | None = None

    def note(name: str, _: Any, given: tuple[torch.Tensor]) -> None:
        nonlocal latest
        if given[0].numel():
            # Neighbouring layers, such as those of queries, keys and values, read the same tensor.
            if not latest or latest[0] is not given[0]:
                latest = given[0], whitening_of(given[0].flatten(0, -2))
            found[name] = latest[1]

    with ExitStack() as hooks:
        for name in policy.parameters:
            layer, is_first_matrix, _ = name.partition(".lora_A.")
            # An adapter on a bare parameter, as a mixture's experts have, is not given its inputs.
            if is_first_matrix and not hasattr(module := policy.model.get_submodule(layer), "parameter_name"):
                hooks.enter_context(module.register_forward_pre_hook(partial(note, name)))
        predict(policy.model, rows, fast=policy.fast, head_kind=policy.head_kind)
    policy.wait_for_other_ranks()
    return found


@torch.no_grad()
def whiten_untrained(policy: Policy, whitenings: dict[str, Whitening]) -> None:
    """An adapter whose second matrix is still zero computes the same with any first one."""
    for name, whiten in whitenings.items():
        if not policy.parameters[name.replace(".lora_A.", ".lora_B.")].any():
            policy.parameters[name].copy_(whiten(policy.parameters[name]))
