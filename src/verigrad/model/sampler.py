"""What every sampler takes, and the sampler that uses the trainer's own model, in this process and any other ranks."""

import contextlib
import itertools
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass, field
from random import Random
from typing import Protocol

import torch

from verigrad.model.chat_template import template_of
from verigrad.model.decoding import NextLogits
from verigrad.model.policy import Policy
from verigrad.model.token_choice import Shaping, choose_tokens
from verigrad.types import Completion, StopReason
from verigrad.util import ranks
from verigrad.util.hashing import derive_seed
from verigrad.util.memory import TokenBudget


@dataclass(frozen=True)
class Limits:
    max_new_tokens: int
    min_new_tokens: int = 0
    stop: tuple[str, ...] = ()

    def within(self, room: int | None) -> "Limits":
        """These limits, for an answer that has room for only so many tokens."""
        if room is None or room >= self.max_new_tokens:
            return self
        return Limits(room, min(room, self.min_new_tokens), self.stop)


@dataclass(frozen=True)
class Request:
    prompt_ids: tuple[int, ...]
    count: int
    seed: int
    # Zero takes the likeliest token.
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    # So many leading ids are an earlier request's prompt and completion, in this hold. The model was told the rest.
    known: int = 0
    # The most new tokens, if that is under the limits'. At least 1.
    room: int | None = None
    # A group's requests stay on one rank or server, where their cache is.
    group: int | None = None


class Sampler(Protocol):
    @property
    def capacity(self) -> int | None:
        """How many tokens it can keep from turn to turn, if it knows."""

    def sample(self, requests: Sequence[Request], limits: Limits) -> list[list[Completion]]:
        """Each request's completions, in order, from the adapter weights that the policy holds now."""

    def holding(self) -> contextlib.AbstractContextManager[None]:
        """Within this the weights must not change, and what was computed for one turn is kept for the next."""

    def forget(self, texts: Iterable[Sequence[int]]) -> None:
        """Free what is kept for episodes that have ended. Give each one's last prompt and completion, as one text."""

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
        # Whether the thought is in the model's own marks, which a spelled tag does not close.
        self._is_marked = self._is_thinking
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
        template = self._template
        text, self._is_marked = template.decode(ids[-template.longest_mark :], in_thought=self._is_marked)
        latest = template.split(text)
        if latest.thinking:
            self._is_thinking = latest.is_cut_off
        if self._is_thinking or (latest.thinking and not latest.text):
            self._content_start = None
        # The last token decides, since those before it may be what is left of a spelled tag.
        elif self._content_start is None and template.decode(ids[-1:])[0].strip():
            self._content_start = len(ids) - 1


@dataclass
class _Row:
    prompt_ids: tuple[int, ...]
    shaping: Shaping
    limits: Limits
    stopping: StoppingCriteria
    rng: Random
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    stop_reason: StopReason = "length"

    @property
    def text(self) -> tuple[int, ...]:
        return (*self.prompt_ids, *self.ids) if self.ids else self.prompt_ids


class LocalSampler:
    """Samples token by token. It never calls `generate`, so no generation config changes the distribution."""

    def __init__(self, policy: Policy, batch_tokens: int, *, is_alone: bool = False) -> None:
        """One that `is_alone` gives the other ranks no share."""
        self._policy = policy
        self._is_alone = is_alone
        self._budget = TokenBudget(batch_tokens, "sampler.batch_tokens", can_retry=not policy.is_sharded)

    @property
    def capacity(self) -> int:
        return self._budget.tokens * (1 if self._is_alone else ranks.count())

    @contextlib.contextmanager
    def holding(self) -> Iterator[None]:
        yield

    def forget(self, texts: Iterable[Sequence[int]]) -> None:
        """Every turn is read afresh."""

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
            prompt, shaping = request.prompt_ids, Shaping(request.temperature, request.top_k, request.top_p)
            rngs = [Random(derive_seed(request.seed, index)) for index in range(request.count)]
            own = limits.within(request.room)
            groups.append(
                [_Row(prompt, shaping, own, StoppingCriteria(self._policy, own, prompt), rng) for rng in rngs]
            )
        # FSDP keeps the tensors that it gathers into, and those made in inference mode could not be trained with.
        with torch.no_grad() if self._policy.is_sharded else torch.inference_mode():
            _Scheduler(self._policy, list(itertools.chain(*groups)), limits, budget).run()
        return [[Completion(row.ids, row.logprobs, row.stop_reason) for row in group] for group in groups]


# Each row has a whole vocabulary of logits at every step.
_MOST_ROWS = {"cpu": 256, "cuda": 1024}
# The length that an answer is taken to have until some have finished, and the least after that.
_FIRST_GUESS, _LEAST_GUESS = 128, 32
# An answer that goes on is taken to get this much longer.
_STILL_TO_GROW = 1.5
# A pass over new prompts holds up the rows that are running, so they wait until this share of the batch is free.
_WORTH_A_PASS = 0.25


class _Scheduler:
    """Continuous batching: rows begin as room comes free, and the latest wait again if the others outgrow the budget.

    It learns nothing from one call for the next, so a resumed run makes the same batches.
    """

    def __init__(self, policy: Policy, rows: Sequence[_Row], limits: Limits, budget: int) -> None:
        self._decoder = policy.decoder(budget)
        self._end_tokens, self._limits, self._budget = policy.end_token_ids, limits, budget
        self._most_rows = _MOST_ROWS[policy.model.device.type]
        # Equal prompts are side by side, and like ones near: by their beginnings if those are shared, or their lengths.
        self._rows = sorted(rows, key=lambda row: (0 if policy.fast else len(row.prompt_ids), row.prompt_ids))
        self._waiting = deque(range(len(rows)))
        # In the order that they began. Each has drawn a token that the decoder has yet to be given.
        self._running: dict[int, _Row] = {}
        self._finished = self._finished_tokens = 0

    def run(self) -> None:
        while self._waiting or self._running:
            if joining := self._admit():
                self._draw(self._decoder.add(joining))
            while len(self._running) > 1 and self._decoder.tokens + len(self._running) > self._budget:
                # It keeps its tokens, and reads them as part of its prompt when it begins again.
                latest, _ = self._running.popitem()
                self._decoder.drop([latest])
                self._waiting.appendleft(latest)
            if self._running:
                self._draw(self._decoder.advance({number: row.ids[-1] for number, row in self._running.items()}))

    def _admit(self) -> dict[int, tuple[int, ...]]:
        """Move the waiting rows that fit to those that run, and give their texts."""
        if not self._waiting or (self._running and not self._decoder.takes_latecomers):
            return {}
        room: float = self._budget - self._decoder.tokens - sum(map(self._expected_growth, self._running.values()))
        places = self._most_rows - len(self._running)
        if self._running and min(room / self._budget, places / self._most_rows) < _WORTH_A_PASS:
            return {}
        numbers: list[int] = []
        texts: list[tuple[int, ...]] = []
        while self._waiting and len(numbers) < places:
            row = self._rows[self._waiting[0]]
            room -= self._decoder.cost(row.text, texts) + self._expected_growth(row)
            if room < 0 and self._running:
                break
            numbers.append(self._waiting.popleft())
            texts.append(row.text)
            self._running[numbers[-1]] = row
        return dict(zip(numbers, texts, strict=True))

    def _expected_growth(self, row: _Row) -> float:
        usual = max(_LEAST_GUESS, self._finished_tokens / self._finished) if self._finished else _FIRST_GUESS
        length = max(usual, row.limits.min_new_tokens, _STILL_TO_GROW * len(row.ids))
        return min(length, row.limits.max_new_tokens) - len(row.ids)

    def _draw(self, found: NextLogits) -> None:
        """Give each of these rows its next token, and let go of those that it finishes."""
        alike: dict[tuple[Shaping, bool], list[int]] = defaultdict(list)
        for number in found.index_of_row:
            row = self._rows[number]
            alike[row.shaping, len(row.ids) >= row.limits.min_new_tokens].append(number)
        finished = []
        for (shaping, may_stop), numbers in alike.items():
            index = [found.index_of_row[number] for number in numbers]
            uniforms = [self._rows[number].rng.random() for number in numbers]
            drawn = choose_tokens(found.logits, index, uniforms, shaping, banned=() if may_stop else self._end_tokens)
            for number, token, logprob in zip(numbers, *drawn, strict=True):
                row = self._rows[number]
                row.ids.append(token)
                row.logprobs.append(logprob)
                row.stop_reason = row.stopping.reason(row.ids)
                if row.stop_reason != "length" or len(row.ids) == row.limits.max_new_tokens:
                    finished.append(number)
        self._finished += len(finished)
        self._finished_tokens += sum(len(self._running.pop(number).ids) for number in finished)
        self._decoder.drop(finished)
