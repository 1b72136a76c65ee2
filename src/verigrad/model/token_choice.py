"""Draw each row's next token from the model's logits."""

import math
from collections.abc import Collection, Sequence

import torch

from verigrad.model.logprobs import tempered
from verigrad.model.tensors import on_device
from verigrad.util.errors import DivergedError

_STRETCH = 128


def choose_tokens(
    logits: torch.Tensor,
    index: Sequence[int],
    uniforms: Sequence[float],
    temperature: float,
    top_k: int | None,
    top_p: float,
    banned: Collection[int],
) -> tuple[list[int], list[float]]:
    """A token and its log-probability for each of B rows, where row b reads `logits[index[b]]`.

    Inverting the cumulative distribution at the row's own uniform number is much quicker than
    `torch.multinomial`, and makes a sample independent of what else is in the batch.
    """
    device, used = logits.device, {number: place for place, number in enumerate(sorted(set(index)))}
    inverse = on_device([used[number] for number in index], device)
    if len(used) < len(logits):
        logits = logits[on_device(list(used), device)]
    logprobs = allowed = tempered(logits.float(), temperature or 1.0)
    if banned:
        allowed = logprobs.index_fill(1, on_device(list(banned), device), -torch.inf)
    if temperature == 0:
        tokens = allowed.argmax(-1)[inverse]
    else:
        probabilities = allowed.softmax(-1) if banned else allowed.exp()
        tokens = _invert(_truncate(probabilities, top_k, top_p), inverse, uniforms)
    tokens = tokens.clamp(max=logits.shape[-1] - 1)
    # The one time in a step that the host waits for a GPU.
    chosen, found = torch.stack([tokens.double(), logprobs[inverse, tokens].double()]).tolist()
    if any(map(math.isnan, found)):
        raise DivergedError("the model's output")
    return list(map(int, chosen)), found


def _invert(probabilities: torch.Tensor, rows: torch.Tensor, uniforms: Sequence[float]) -> torch.Tensor:
    """Find each row's token at its uniform number: among stretches of the vocabulary first, as one long sum is slow."""
    missing = -probabilities.shape[-1] % _STRETCH
    if missing:
        probabilities = torch.nn.functional.pad(probabilities, (0, missing))
    stretches = probabilities.unflatten(-1, (-1, _STRETCH))
    found, left = _locate(stretches.sum(-1)[rows], on_device(uniforms, rows.device, torch.float64))
    return found * _STRETCH + _locate(stretches[rows, found], left)[0]


def _locate(masses: torch.Tensor, shares: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """For each row, the column in which that share of its mass is reached, and how far into the column."""
    ends = masses.cumsum(-1, dtype=torch.float64)
    # Short of the whole, which would lie past the last column that has any mass.
    targets = shares.clamp(0, 1 - 1e-15)[:, None] * ends[:, -1:]
    # Masses that are not numbers would be found past the end.
    found = torch.searchsorted(ends, targets, right=True).clamp(max=masses.shape[-1] - 1)
    return found[:, 0], (1 - (ends.gather(1, found) - targets) / masses.gather(1, found))[:, 0]


def _truncate(probabilities: torch.Tensor, top_k: int | None, top_p: float) -> torch.Tensor:
    if top_k is None and top_p >= 1:
        return probabilities
    vocabulary = probabilities.shape[-1]
    kept, order = probabilities.topk(min(top_k or vocabulary, vocabulary))
    if top_p < 1:
        mass_before = kept.cumsum(-1) - kept
        kept = kept.masked_fill(mass_before >= top_p * kept.sum(-1, keepdim=True), 0)
    return torch.zeros_like(probabilities).scatter_(1, order, kept)
