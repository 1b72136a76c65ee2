"""Requests for a tiny model, and ways to sample and check its answers."""

import pytest
import torch

from verigrad.model.sampler import Limits, LocalSampler, Request
from verigrad.types import Exchange

# A shared beginning, a prompt that is the beginning of another, and one longer than a piece of prefill.
PROMPTS = [(1, 9, 8, 7), (1, 9, 8, 6, 5), (1, 9, 8), (4,), tuple(3 + index % 300 for index in range(600))]
REQUESTS = [Request(prompt, 4, seed, temperature=0.6) for seed, prompt in enumerate(PROMPTS)]
LIMITS = Limits(max_new_tokens=8, stop=("e",))


def sample(policy, requests=REQUESTS, limits=LIMITS, batch_tokens=10_000):
    return LocalSampler(policy, batch_tokens).sample(requests, limits)


def ids_of(groups):
    return [[completion.ids for completion in group] for group in groups]


def assert_trainer_agrees(policy, requests, groups):
    for request, group in zip(requests, groups, strict=True):
        exchanges = [Exchange(request.prompt_ids, completion.ids) for completion in group]
        for completion, scores in zip(group, policy.score(exchanges, request.temperature).logprobs, strict=True):
            ratio = (scores[: len(completion.ids)] - torch.tensor(completion.logprobs)).exp()
            assert ratio.tolist() == pytest.approx([1.0] * len(ratio), abs=1e-4)
