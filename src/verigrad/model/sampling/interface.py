"""What every sampler takes, and the one definition of why a completion has ended."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from verigrad.model.policy import Policy
from verigrad.types import Completion, StopReason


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
    def __init__(self, policy: Policy, limits: Limits) -> None:
        self._tokenizer = policy.tokenizer
        self._end_tokens = policy.end_token_ids
        self._limits = limits
        # A token has at least one byte, so this many tokens hold any stop text that has just appeared.
        self._tail = max((len(text.encode()) for text in limits.stop), default=0)

    def reason(self, ids: Sequence[int]) -> StopReason:
        """Why a completion with these tokens ends. `length` means that nothing in the last token ends it."""
        if len(ids) <= self._limits.min_new_tokens:
            return "length"
        if ids[-1] in self._end_tokens:
            return "end_token"
        if self._tail:
            tail = self._tokenizer.decode(ids[-self._tail :])
            if any(text in tail for text in self._limits.stop):
                return "stop_text"
        return "length"
