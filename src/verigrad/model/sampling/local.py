"""Sample with the trainer's own model, in this process and any other ranks."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass, field, replace
from random import Random

import torch

from verigrad.model.fast.prefix_tree import shared_length
from verigrad.model.policy import Policy
from verigrad.model.sampling.choose import choose_tokens
from verigrad.model.sampling.interface import Ending, Limits, Request
from verigrad.types import Completion, StopReason
from verigrad.util import ranks
from verigrad.util.errors import DivergedError
from verigrad.util.hashing import derive_seed
from verigrad.util.memory import TokenBudget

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
    """Never calls `generate`, so nothing in a model's generation config changes the distribution."""

    def __init__(self, policy: Policy, batch_tokens: int, *, is_alone: bool = False) -> None:
        """One that `is_alone` gives the other ranks no share."""
        self._policy, self._is_alone = policy, is_alone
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
        """Rows with the same prompt stay together if they fit, and sorting brings shared beginnings side by side."""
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
        decoder, ending = self._policy.decoder(), Ending(self._policy, limits)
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
                    rows[number].stop_reason = ending.reason(rows[number].ids)
            unfinished = {
                number: rows[number].ids[-1] for number in index_of_row if rows[number].stop_reason == "length"
            }
            if not unfinished or length == limits.max_new_tokens:
                return
            logits, index_of_row = decoder.advance(unfinished)
