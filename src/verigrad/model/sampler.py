"""What every sampler takes, and the sampler that uses the trainer's own model, in this process and any other ranks."""

import contextlib
import itertools
import math
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass, field
from random import Random
from typing import Protocol

import torch

from verigrad.model.chat_template import template_of
from verigrad.model.decoding import NextLogits, PlainDecoder, TreeDecoder
from verigrad.model.placement import Placement
from verigrad.model.policy import Policy
from verigrad.model.token_choice import choose_tokens
from verigrad.types import Completion, StopReason
from verigrad.util import ranks
from verigrad.util.hashing import derive_seed
from verigrad.util.memory import TokenBudget
from verigrad.util.terminal import say_if_quiet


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

    @property
    def latest_ids(self) -> tuple[int, ...]:
        """The end of the prompt that opens this turn, which shows whether it begins in a thought."""
        return self.prompt_ids[self.known :] or self.prompt_ids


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
    request: Request
    # The request's place in the call.
    place: int
    limits: Limits
    stopping: StoppingCriteria
    rng: Random
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    stop_reason: StopReason = "length"

    @property
    def text(self) -> tuple[int, ...]:
        return (*self.request.prompt_ids, *self.ids) if self.ids else self.request.prompt_ids

    @property
    def history(self) -> tuple[int, ...]:
        """The text of its episode's last turn."""
        return self.request.prompt_ids[: self.request.known]


class _Hold:
    """What the local sampler keeps from turn to turn. Every rank counts all episodes, and has the rows of its own."""

    def __init__(self) -> None:
        self.decoder: TreeDecoder | PlainDecoder | None = None
        self.placement: Placement[int] = Placement()
        self.turns = 0
        # How many episodes may go on from each text.
        self._episodes: Counter[tuple[int, ...]] = Counter()

    def end_turn(self, requests: Sequence[Request], groups: Sequence[Sequence[Completion]]) -> None:
        self.turns += 1
        for request, group in zip(requests, groups, strict=True):
            self._episodes.update((*request.prompt_ids, *each.ids) for each in group)
        self.forget(each.prompt_ids[: each.known] for each in requests if each.known for _ in range(each.count))

    def forget(self, texts: Iterable[tuple[int, ...]]) -> None:
        for text in texts:
            self._episodes[text] -= 1
            if self._episodes[text] <= 0:
                del self._episodes[text]
                if self.decoder and self.decoder.kept:
                    self.decoder.kept.forget(text)


class LocalSampler:
    """Samples token by token. It never calls `generate`, so no generation config changes the distribution."""

    def __init__(self, policy: Policy, batch_tokens: int, *, is_alone: bool = False) -> None:
        """One that `is_alone` gives the other ranks no share."""
        self._policy = policy
        self._is_alone = is_alone
        self._budget = TokenBudget(batch_tokens, "sampler.batch_tokens", can_retry=not policy.is_sharded)
        self._hold: _Hold | None = None

    @property
    def _ranks(self) -> int:
        return 1 if self._is_alone else ranks.count()

    @property
    def capacity(self) -> int:
        return self._budget.tokens * self._ranks

    @contextlib.contextmanager
    def holding(self) -> Iterator[None]:
        if self._hold:
            yield
            return
        if self._ranks > 1:
            ranks.announce("hold")
            ranks.copy_leaders(self._policy.parameters.values())
        self._hold = _Hold()
        try:
            yield
        finally:
            self._hold = None
        # Not after an error, when the other ranks may be in the middle of an exchange.
        if self._ranks > 1:
            ranks.announce("release")

    def forget(self, texts: Iterable[Sequence[int]]) -> None:
        ended = list(map(tuple, texts))
        if self._hold and ended:
            if self._ranks > 1:
                ranks.announce("forget", ended)
            self._hold.forget(ended)

    def sample(self, requests: Sequence[Request], limits: Limits) -> list[list[Completion]]:
        groups = self._sample_on_ranks(requests, limits) if self._ranks > 1 else self._sample_here(requests, limits)
        if self._hold:
            self._hold.end_turn(requests, groups)
        return groups

    def close(self) -> None:
        """Outside a hold, it has nothing but the policy."""

    def _sample_on_ranks(self, requests: Sequence[Request], limits: Limits) -> list[list[Completion]]:
        ranks.announce("turn" if self._hold else "sample", list(map(vars, requests)), astuple(limits))
        costs = [len(each.prompt_ids) + each.count * limits.max_new_tokens for each in requests]
        if self._hold:
            places = self._hold.placement.place([each.group for each in requests], costs, range(self._ranks))
            own = [index for index, rank in enumerate(places) if rank == ranks.own()]
        else:
            ranks.copy_leaders(self._policy.parameters.values())
            own = ranks.share(costs)
        groups = self._sample_here([requests[index] for index in own], limits)
        self._policy.wait_for_other_ranks()
        shares = ranks.gather([(index, list(map(astuple, group))) for index, group in zip(own, groups, strict=True)])
        return [[Completion(*each) for each in group] for _, group in sorted(itertools.chain(*shares))]

    def _sample_here(self, requests: Sequence[Request], limits: Limits) -> list[list[Completion]]:
        def attempt(budget: int) -> list[list[Completion]]:
            groups = [self._rows_of(request, place, limits) for place, request in enumerate(requests)]
            # FSDP keeps the tensors that it gathers into, and those made in inference mode could not be trained with.
            with torch.no_grad() if self._policy.is_sharded else torch.inference_mode():
                self._decode(list(itertools.chain(*groups)), budget)
            return [[Completion(row.ids, row.logprobs, row.stop_reason) for row in group] for group in groups]

        return self._budget.spend(attempt)

    def _rows_of(self, request: Request, place: int, limits: Limits) -> list[_Row]:
        own, latest = limits.within(request.room), request.latest_ids
        rngs = (Random(derive_seed(request.seed, index)) for index in range(request.count))
        return [_Row(request, place, own, StoppingCriteria(self._policy, own, latest), rng) for rng in rngs]

    def _decode(self, rows: Sequence[_Row], budget: int) -> None:
        hold = self._hold
        if not hold:
            _Scheduler(self._policy, self._policy.decoder(budget), rows, budget).run()
            return
        # The hold gets it back only if all goes well, so an attempt after memory ran out starts from nothing.
        decoder, hold.decoder = hold.decoder or self._policy.decoder(budget), None
        _Scheduler(self._policy, decoder, rows, budget, hold.turns).run()
        hold.decoder = decoder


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

    def __init__(
        self,
        policy: Policy,
        decoder: TreeDecoder | PlainDecoder,
        rows: Sequence[_Row],
        budget: int,
        turn: int | None = None,
    ) -> None:
        """Given the number of a `turn` in a hold, it keeps the rows that finish."""
        self._decoder, self._end_tokens, self._budget = decoder, policy.end_token_ids, budget
        self._kept, self._turn = None if turn is None else decoder.kept, turn or 0
        self._most_rows = _MOST_ROWS[policy.model.device.type]
        # Equal prompts are side by side, and like ones near: by their beginnings if those are shared, or their lengths.
        self._rows = sorted(rows, key=lambda row: (0 if policy.fast else len(row.text), row.text))
        self._waiting = deque(range(len(rows)))
        # In the order that they began. Each has drawn a token that the decoder has yet to be given.
        self._running: dict[int, _Row] = {}
        self._finished = self._finished_tokens = 0
        self._last_begun: tuple[int, ...] = ()

    def run(self) -> None:
        # Kept rows are given up in this order: those that a running row has gone on from, those of paused episodes,
        # those that have had this turn, and those that wait for it. Among equals, the last to be asked for goes first.
        self._prioritize_histories(reversed(self._waiting), math.inf)
        while self._waiting or self._running:
            if joining := self._admit():
                self._prioritize_histories(joining, -math.inf)
                found = self._decoder.add(joining)
                self._keep_for_the_next(*next(reversed(joining.items())))
                self._draw(found)
            while len(self._running) > 1 and self._decoder.tokens + len(self._running) > self._budget:
                # It keeps its tokens, and reads them as part of its prompt when it begins again.
                latest, _ = self._running.popitem()
                self._decoder.drop([latest])
                self._waiting.appendleft(latest)
            if self._running:
                self._draw(self._decoder.advance({number: row.ids[-1] for number, row in self._running.items()}))
            tokens = self._finished_tokens + sum(len(row.ids) for row in self._running.values())
            say_if_quiet("Sampling: %d of %d answers, and %d tokens.", self._finished, len(self._rows), tokens)

    def _admit(self) -> dict[int, tuple[int, ...]]:
        """Move the waiting rows that fit to those that run, and give their texts."""
        if not self._waiting or (self._running and not self._decoder.takes_latecomers):
            return {}
        room: float = self._budget - self._decoder.tokens - sum(map(self._expected_growth, self._running.values()))
        places = self._most_rows - len(self._running)
        if self._running and min(room / self._budget, places / self._most_rows) < _WORTH_A_PASS:
            return {}
        joining: dict[int, tuple[int, ...]] = {}
        for number, cost in zip(
            self._waiting, self._decoder.costs(self._rows[each].text for each in self._waiting), strict=True
        ):
            row = self._rows[number]
            room -= cost + self._expected_growth(row)
            if len(joining) == places or (room < 0 and self._running):
                break
            joining[number], self._running[number] = row.text, row
        for _ in joining:
            self._waiting.popleft()
        return joining

    def _keep_for_the_next(self, number: int, text: tuple[int, ...]) -> None:
        """Rows wait in order, so no other prompt has more in common with the next than the last to begin."""
        if kept := self._decoder.kept:
            kept.forget(self._last_begun)
            self._last_begun = text if self._waiting and text not in kept else ()
            if self._last_begun:
                kept.keep(number, text, (-math.inf, 0))

    def _prioritize_histories(self, numbers: Iterable[int], level: float) -> None:
        if self._kept:
            for number in numbers:
                self._kept.prioritize(self._rows[number].history, (level, -number))

    def _expected_growth(self, row: _Row) -> float:
        usual = max(_LEAST_GUESS, self._finished_tokens / self._finished) if self._finished else _FIRST_GUESS
        length = max(usual, row.limits.min_new_tokens, _STILL_TO_GROW * len(row.ids))
        return min(length, row.limits.max_new_tokens) - len(row.ids)

    def _draw(self, found: NextLogits) -> None:
        """Give each of these rows its next token, and let go of those that it finishes."""
        alike: dict[tuple[float, int | None, float, bool], list[int]] = defaultdict(list)
        for number in found.index_of_row:
            row = self._rows[number]
            may_stop = len(row.ids) >= row.limits.min_new_tokens
            alike[row.request.temperature, row.request.top_k, row.request.top_p, may_stop].append(number)
        finished = []
        for (temperature, top_k, top_p, may_stop), numbers in alike.items():
            index = [found.index_of_row[number] for number in numbers]
            uniforms = [self._rows[number].rng.random() for number in numbers]
            banned = () if may_stop else self._end_tokens
            drawn = choose_tokens(found.logits, index, uniforms, temperature, top_k, top_p, banned)
            for number, token, logprob in zip(numbers, *drawn, strict=True):
                row = self._rows[number]
                row.ids.append(token)
                row.logprobs.append(logprob)
                row.stop_reason = row.stopping.reason(row.ids)
                if row.stop_reason != "length" or len(row.ids) == row.limits.max_new_tokens:
                    finished.append(number)
        for number in finished:
            row = self._running.pop(number)
            self._finished += 1
            self._finished_tokens += len(row.ids)
            if self._kept:
                self._kept.keep(number, row.text, (self._turn, -row.place))
        self._decoder.drop(finished)
