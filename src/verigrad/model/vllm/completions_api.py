"""Requests and completions as vLLM's /v1/completions takes and gives them."""

from typing import Any

from verigrad.model.sampling.interface import Limits, Request, StoppingCriteria
from verigrad.model.vllm.client import Choice
from verigrad.types import Completion
from verigrad.util.hashing import derive_seed

# A server takes no more. It runs on past the others, and `as_completion` cuts there.
_MOST_STOP_TEXTS = 4


def as_body(request: Request, limits: Limits, end_tokens: frozenset[int]) -> dict[str, Any]:
    """Every setting is stated, so that none of a server's own defaults applies."""
    return {
        "prompt": request.prompt_ids,
        "n": request.count,
        # Sample i takes seed + i, so neighbouring seeds would repeat each other's samples.
        "seed": derive_seed(request.seed) >> 1,
        "temperature": request.temperature,
        "top_k": request.top_k or 0,
        "top_p": request.top_p,
        "min_p": 0,
        "repetition_penalty": 1,
        "presence_penalty": 0,
        "frequency_penalty": 0,
        "max_tokens": limits.max_new_tokens,
        "min_tokens": limits.min_new_tokens,
        "stop": limits.stop[:_MOST_STOP_TEXTS],
        "stop_token_ids": sorted(end_tokens),
        "skip_special_tokens": False,
        "spaces_between_special_tokens": False,
        "logprobs": 0,
        "return_token_ids": True,
        "return_tokens_as_token_ids": True,
    }


def as_completion(choice: Choice, ending: StoppingCriteria) -> Completion:
    ids, logprobs = [], [min(value, 0.0) for value in choice.logprobs.token_logprobs]
    for token in choice.token_ids:
        ids.append(token)
        if (reason := ending.reason(ids)) != "length":
            return Completion(ids, logprobs[: len(ids)], reason)
    return Completion(ids, logprobs, "length" if choice.finish_reason == "length" else "stop_text")
