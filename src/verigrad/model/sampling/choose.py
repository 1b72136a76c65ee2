"""Pick next tokens from logits."""

from collections.abc import Collection, Sequence

import torch

from verigrad.model.logprobs import tempered
from verigrad.model.sampling.interface import Request

_STRETCH = 128


def choose_tokens(
    logits: torch.Tensor, index: Sequence[int], uniforms: Sequence[float], request: Request, banned: Collection[int]
) -> tuple[list[int], list[float]]:
    """A token and its log-probability for each of B rows, where row b reads `logits[index[b]]`.

    Inverting the cumulative distribution at the row's own uniform number is much quicker than
    `torch.multinomial`, and makes a sample independent of what else is in the batch.
    """
    used, inverse = torch.tensor(index, device=logits.device).unique(return_inverse=True)
    logprobs = tempered((logits if len(used) == len(logits) else logits[used]).float(), request.temperature or 1.0)
    allowed = logprobs.index_fill(1, used.new_tensor(list(banned)), -torch.inf).log_softmax(-1) if banned else logprobs
    if request.temperature == 0:
        tokens = allowed.argmax(-1)[inverse]
    else:
        tokens = _invert(_truncate(allowed.exp(), request.top_k, request.top_p), inverse, uniforms)
    return tokens.tolist(), logprobs[inverse, tokens].tolist()


def _invert(probabilities: torch.Tensor, rows: torch.Tensor, uniforms: Sequence[float]) -> torch.Tensor:
    """First among stretches of the vocabulary and then within one, since a running sum of all of it is slow."""
    if missing := -probabilities.shape[-1] % _STRETCH:
        probabilities = torch.nn.functional.pad(probabilities, (0, missing))
    stretches = probabilities.unflatten(-1, (-1, _STRETCH))
    found, left = _locate(stretches.sum(-1)[rows], torch.tensor(uniforms, dtype=torch.float64, device=rows.device))
    return found * _STRETCH + _locate(stretches[rows, found], left)[0]


def _locate(masses: torch.Tensor, shares: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """For each row, the column in which that share of its mass is reached, and how far into the column."""
    ends = masses.cumsum(-1, dtype=torch.float64)
    # Short of the whole, which would lie past the last column that has any mass.
    targets = shares.clamp(0, 1 - 1e-15)[:, None] * ends[:, -1:]
    found = torch.searchsorted(ends, targets, right=True)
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
