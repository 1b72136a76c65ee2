"""What every sampler takes, and the sampler that uses the trainer's own model, in this process and any other ranks."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import astuple, dataclass, field, replace
from random import Random
from typing import Protocol

import torch

from verigrad.model.chat_template import template_of
from verigrad.model.fast.prefix_tree import shared_length
from verigrad.model.logprobs import tempered
from verigrad.model.policy import Policy
from verigrad.types import Completion, StopReason
from verigrad.util import ranks
from verigrad.util.errors import DivergedError
from verigrad.util.hashing import derive_seed
from verigrad.util.memory import TokenBudget


@dataclass(frozen=True)
class Request:
    prompt_ids: tuple[int, ...]
    count: int
    seed: int
    # Zero takes the likeliest token.
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0


@dataclass(frozen=True)
class Limits:
    max_new_tokens: int
    min_new_tokens: int = 0
    stop: tuple[str, ...] = ()


class Sampler(Protocol):
    def sample(self, requests: Sequence[Request], limits: Limits) -> list[list[Completion]]:
        """Each request's completions, in order, from the adapter weights that the policy holds now."""

    def close(self) -> None:
        """Stop whatever it has started."""


class StoppingCriteria:
    """Says when one answer ends. It follows that answer's thoughts, so ask it after every token, and of no other."""

    def __init__(self, policy: Policy, limits: Limits, prompt_ids: Sequence[int] = ()) -> None:
        self._tokenizer = policy.tokenizer
        self._template = template_of(policy.tokenizer)
        self._end_tokens = policy.end_token_ids
        self._limits = limits
        # A token has at least one byte, so this many tokens hold any stop text that has just appeared.
        self._tail = max((len(text.encode()) for text in limits.stop), default=0)
        self._follows_thoughts = bool(limits.stop and self._template.marks)
        self._is_thinking = self._follows_thoughts and self._template.starts_in_thought(prompt_ids)
        # Where the content begins, once it has. Only the content is searched for stop texts.
        self._content_start = None if self._follows_thoughts else 0

    def reason(self, ids: Sequence[int]) -> StopReason:
        """Why a completion with these tokens ends. `length` means that nothing in the last token ends it."""
        if self._follows_thoughts:
            self._follow_thoughts(ids)
        if len(ids) <= self._limits.min_new_tokens:
            return "length"
        if ids[-1] in self._end_tokens:
            return "end_token"
        if self._tail and self._content_start is not None:
            start = max(self._content_start, len(ids) - self._tail)
            tail = self._tokenizer.decode(ids[start:])
            if self._follows_thoughts and start == self._content_start:
                # The blank line after a thought is no part of the content.
                tail = tail.lstrip()
            if any(text in tail for text in self._limits.stop):
                return "stop_text"
        return "length"

    def _follow_thoughts(self, ids: Sequence[int]) -> None:
        latest = self._template.split(self._template.decode(ids[-self._template.longest_mark :]))
        if latest.thinking:
            self._is_thinking = latest.is_cut_off
        if self._is_thinking:
            self._content_start = None
        elif self._content_start is None and latest.text.strip():
            self._content_start = len(ids) - 1


# Decoding a few rows at a time is slow, so an answer counts as no longer than this when its group is split.
_COUNTED_ANSWER_TOKENS = 128


@dataclass
class _Row:
    prompt_ids: tuple[int, ...]
    # The request without its prompt and seed: rows that have the same one are drawn together.
    settings: Request
    rng: Random
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    stop_reason: StopReason = "length"


class LocalSampler:
    """Samples token by token. It never calls `generate`, so no generation config changes the distribution."""

    def __init__(self, policy: Policy, batch_tokens: int, *, is_alone: bool = False) -> None:
        """One that `is_alone` gives the other ranks no share."""
        self._policy = policy
        self._is_alone = is_alone
        self._budget = TokenBudget(batch_tokens, "sampler.batch_tokens", can_retry=not policy.is_sharded)
        self._end_tokens = policy.end_token_ids

    def sample(self, requests: Sequence[Request], limits: Limits) -> list[list[Completion]]:
        if self._is_alone or ranks.count() == 1:
            return self._budget.spend(lambda tokens: self._sample(requests, limits, tokens))
        ranks.announce("sample", list(map(astuple, requests)), astuple(limits))
        ranks.copy_leaders(self._policy.parameters.values())
        own = ranks.share([len(each.prompt_ids) + each.count * limits.max_new_tokens for each in requests])
        groups = self._budget.spend(lambda tokens: self._sample([requests[index] for index in own], limits, tokens))
        self._policy.wait_for_other_ranks()
        shares = ranks.gather([(index, list(map(astuple, group))) for index, group in zip(own, groups, strict=True)])
        return [[Completion(*each) for each in group] for _, group in sorted(itertools.chain(*shares))]

    def close(self) -> None:
        """It holds nothing but the policy."""

    def _sample(self, requests: Sequence[Request], limits: Limits, budget: int) -> list[list[Completion]]:
        groups = []
        for request in requests:
            settings = replace(request, prompt_ids=(), count=1, seed=0)
            rngs = [Random(derive_seed(request.seed, index)) for index in range(request.count)]
            groups.append([_Row(request.prompt_ids, settings, rng) for rng in rngs])
        # FSDP keeps the tensors that it gathers into, and those made in inference mode could not be trained with.
        with torch.no_grad() if self._policy.is_sharded else torch.inference_mode():
            for batch in self._batches([row for group in groups for row in group], limits, budget):
                self._decode(batch, limits)
        return [[Completion(row.ids, row.logprobs, row.stop_reason) for row in group] for group in groups]

    def _batches(self, rows: list[_Row], limits: Limits, budget: int) -> Iterator[list[_Row]]:
        """Cut rows into batches within the budget. Rows with one prompt stay together, beside similar prompts."""
        by_prompt: dict[tuple[int, ...], list[_Row]] = defaultdict(list)
        for row in rows:
            by_prompt[row.prompt_ids].append(row)
        batch: list[_Row] = []
        tokens = 0
        size = max(1, budget // min(limits.max_new_tokens, _COUNTED_ANSWER_TOKENS))
        parts = [
            (ids, all_[i : i + size]) for ids, all_ in sorted(by_prompt.items()) for i in range(0, len(all_), size)
        ]
        for prompt, group in parts:
            cost = len(prompt) + len(group) * limits.max_new_tokens
            shared = shared_length(batch[-1].prompt_ids, prompt) if batch else 0
            if batch and (not self._policy.fast or tokens + cost - shared > budget):
                yield batch
                batch, tokens, shared = [], 0, 0
            batch += group
            tokens += cost - shared
        if batch:
            yield batch

    def _decode(self, rows: list[_Row], limits: Limits) -> None:
        decoder = self._policy.decoder()
        stopping = [StoppingCriteria(self._policy, limits, row.prompt_ids) for row in rows]
        logits, index_of_row = decoder.start([row.prompt_ids for row in rows])
        for length in range(1, limits.max_new_tokens + 1):
            if not logits.amax(-1).isfinite().all():
                raise DivergedError("the model's output")
            may_stop = length > limits.min_new_tokens
            alike: dict[Request, list[int]] = defaultdict(list)
            for number in index_of_row:
                alike[rows[number].settings].append(number)
            for settings, numbers in alike.items():
                tokens, logprobs = choose_tokens(
                    logits,
                    [index_of_row[number] for number in numbers],
                    [rows[number].rng.random() for number in numbers],
                    settings,
                    banned=() if may_stop else self._end_tokens,
                )
                for number, token, logprob in zip(numbers, tokens, logprobs, strict=True):
                    rows[number].ids.append(token)
                    rows[number].logprobs.append(logprob)
                    rows[number].stop_reason = stopping[number].reason(rows[number].ids)
            unfinished = {
                number: rows[number].ids[-1] for number in index_of_row if rows[number].stop_reason == "length"
            }
            if not unfinished or length == limits.max_new_tokens:
                return
            logits, index_of_row = decoder.advance(unfinished)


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
    """Find each row's token at its uniform number: among stretches of the vocabulary first, as one long sum is slow."""
    missing = -probabilities.shape[-1] % _STRETCH
    if missing:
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
