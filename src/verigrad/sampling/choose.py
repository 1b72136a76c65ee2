"""Pick next tokens from logits."""

from collections.abc import Collection, Sequence

import torch

from verigrad.sampling.interface import Request


def choose_tokens(
    logits: torch.Tensor, index: Sequence[int], uniforms: Sequence[float], request: Request, banned: Collection[int]
) -> tuple[list[int], list[float]]:
    """A token and its log-probability for each of B rows, where row b reads `logits[index[b]]`.

    Inverting the cumulative distribution at the row's own uniform number is much quicker than
    `torch.multinomial`, and makes a sample independent of what else is in the batch.
    """
    used, inverse = torch.tensor(index, device=logits.device).unique(return_inverse=True)
    logprobs = (logits[used].float() / (request.temperature or 1.0)).log_softmax(-1)
    allowed = logprobs.index_fill(1, used.new_tensor(list(banned)), -torch.inf).log_softmax(-1) if banned else logprobs
    if request.temperature == 0:
        tokens = allowed.argmax(-1)[inverse]
    else:
        cumulative = _truncate(allowed.exp(), request.top_k, request.top_p).cumsum(-1, dtype=torch.float64)
        targets = cumulative.new_tensor(uniforms) * cumulative[:, -1:]
        found = torch.searchsorted(cumulative, targets, right=True)
        tokens = found.gather(0, inverse[None])[0].clamp(max=logits.shape[-1] - 1)
    return tokens.tolist(), logprobs[inverse, tokens].tolist()


def _truncate(probabilities: torch.Tensor, top_k: int | None, top_p: float) -> torch.Tensor:
    if top_k is None and top_p >= 1:
        return probabilities
    vocabulary = probabilities.shape[-1]
    kept, order = probabilities.topk(min(top_k or vocabulary, vocabulary))
    if top_p < 1:
        mass_before = kept.cumsum(-1) - kept
        kept = kept.masked_fill(mass_before >= top_p * kept.sum(-1, keepdim=True), 0)
    return torch.zeros_like(probabilities).scatter_(1, order, kept)
