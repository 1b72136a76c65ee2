"""Sample with the trainer's own model, in this process."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from random import Random

import torch

from verigrad.errors import DivergedError
from verigrad.hashing import derive_seed
from verigrad.policy.decoding import Decoder, PlainDecoder, TreeDecoder
from verigrad.policy.policy import Policy
from verigrad.policy.prefix_tree import shared_length
from verigrad.sampling.choose import choose_tokens
from verigrad.sampling.interface import Completion, Limits, Request
from verigrad.tables.values import StopReason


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

    def __init__(self, policy: Policy, batch_tokens: int) -> None:
        self._policy = policy
        self._batch_tokens = batch_tokens
        self._end_tokens = policy.end_token_ids

    @torch.inference_mode()
    def sample(self, requests: Sequence[Request], limits: Limits) -> list[list[Completion]]:
        groups = []
        for request in requests:
            settings = replace(request, prompt_ids=(), count=1, seed=0)
            rngs = [Random(derive_seed(request.seed, index)) for index in range(request.count)]
            groups.append([_Row(request.prompt_ids, settings, rng) for rng in rngs])
        for batch in self._batches([row for group in groups for row in group], limits):
            self._decode(batch, limits)
        return [[Completion(row.ids, row.logprobs, row.stop_reason) for row in group] for group in groups]

    def _batches(self, rows: list[_Row], limits: Limits) -> Iterator[list[_Row]]:
        """Rows with the same prompt stay together, and sorting brings shared beginnings side by side."""
        by_prompt: dict[tuple[int, ...], list[_Row]] = defaultdict(list)
        for row in rows:
            by_prompt[row.prompt_ids].append(row)
        batch: list[_Row] = []
        tokens = 0
        for prompt, group in sorted(by_prompt.items()):
            cost = len(prompt) + len(group) * limits.max_new_tokens
            shared = shared_length(batch[-1].prompt_ids, prompt) if batch else 0
            if batch and (not self._policy.fast or tokens + cost - shared > self._batch_tokens):
                yield batch
                batch, tokens, shared = [], 0, 0
            batch += group
            tokens += cost - shared
        if batch:
            yield batch

    def _decode(self, rows: list[_Row], limits: Limits) -> None:
        decoder: Decoder = (TreeDecoder if self._policy.fast else PlainDecoder)(self._policy.model)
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
                    if may_stop:
                        rows[number].stop_reason = self._stop_reason(rows[number].ids, limits.stop)
            unfinished = {
                number: rows[number].ids[-1] for number in index_of_row if rows[number].stop_reason == "length"
            }
            if not unfinished or length == limits.max_new_tokens:
                return
            logits, index_of_row = decoder.advance(unfinished)

    def _stop_reason(self, ids: list[int], stop: tuple[str, ...]) -> StopReason:
        if ids[-1] in self._end_tokens:
            return "end_token"
        if stop:
            # A token has at least one byte, so this many tokens hold any stop text that has just appeared.
            tail = self._policy.tokenizer.decode(ids[-max(len(text.encode()) for text in stop) :])
            if any(text in tail for text in stop):
                return "stop_text"
        return "length"
