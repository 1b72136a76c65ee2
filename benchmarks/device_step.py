"""Time sampling and one GRPO update on this machine's device, beside plain transformers. The last line is JSON.

It needs only the packages that docs/gpus.md lists, and its model has random weights. The peer samples with
`generate`, and trains on each group as one padded batch.
"""

import argparse
import json
import random
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from random_models import SIZES, backward, learner_for, random_policy

from verigrad.model.budgets import batch_tokens
from verigrad.model.device import choose_device, choose_dtype
from verigrad.model.policy import Policy
from verigrad.model.sampler import Limits, LocalSampler, Request
from verigrad.types import Episode

_WARM_UP_TOKENS = 8
# Samples, and returns the function that computes their gradient.
Side = Callable[[Policy, list[list[int]], argparse.Namespace], Callable[[], object]]


def advantage_of(position: int) -> float:
    return (-1.0) ** position


def ours(policy: Policy, prompts: list[list[int]], args: argparse.Namespace) -> Callable[[], object]:
    requests = [Request(tuple(prompt), args.group_size, seed) for seed, prompt in enumerate(prompts)]
    learner = learner_for(policy, {"aggregation": "token_mean", "beta": 0}, sampler={"max_new_tokens": args.new_tokens})
    groups = LocalSampler(policy, batch_tokens(policy, learner.config)).sample(requests, Limits(args.new_tokens))
    step = [
        Episode(prompt, each.ids, sampler_logprobs=each.logprobs, advantage=advantage_of(position))
        for prompt, group in zip(prompts, groups, strict=True)
        for position, each in enumerate(group)
    ]
    assert {len(row.completion_ids) for row in step} == {args.new_tokens}
    return lambda: backward(learner, step, learner.budget.tokens)


def plain(policy: Policy, prompts: list[list[int]], args: argparse.Namespace) -> Callable[[], object]:
    model, new = policy.model, args.new_tokens
    ids = torch.tensor(prompts, device=model.device).repeat_interleave(args.group_size, 0)
    texts = model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=True, top_k=0, max_new_tokens=new)
    assert texts.shape[1] == ids.shape[1] + new
    advantages = torch.tensor([[advantage_of(position)] for position in range(args.group_size)], device=model.device)

    def train() -> None:
        for group in texts.split(args.group_size):
            logits = model(group[:, :-1], logits_to_keep=new, use_cache=False).logits.float()
            logprobs = logits.log_softmax(-1).gather(-1, group[:, -new:, None])[..., 0]
            (-(advantages * logprobs).sum() / (len(texts) * new)).backward()

    return train


def measure(side: Side, args: argparse.Namespace, device: str, dtype: str) -> dict[str, Any]:
    policy, rng = random_policy(args.size, device, dtype, fast=side is ours), random.Random(0)
    optimizer, sampling, training = torch.optim.AdamW(policy.parameters.values(), lr=1e-6), [], []
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()

    def now() -> float:
        if device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    for step in range(1 + args.steps):
        # No two rounds of a real run have the same shapes, so no step may gain from an earlier one's.
        length = args.prompt_tokens + step
        prompts = [rng.choices(range(SIZES[args.size][-1]), k=length) for _ in range(args.prompts)]
        sizes = args if step else argparse.Namespace(**vars(args) | {"new_tokens": _WARM_UP_TOKENS})
        started, train, sampled = now(), side(policy, prompts, sizes), now()
        optimizer.zero_grad()
        train()
        optimizer.step()
        sampling.append(sampled - started)
        training.append(now() - sampled)
    return {
        "sampling_seconds": round(statistics.median(sampling[1:]), 3),
        "training_seconds": round(statistics.median(training[1:]), 3),
        "peak_gpu_mb": torch.cuda.max_memory_allocated() // 2**20 if device == "cuda" else None,
        "fast_path": policy.fast,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("auto", "cpu", "cuda"), default="auto")
    parser.add_argument("--size", choices=SIZES, default="0.6b")
    counts = {"prompts": 8, "group-size": 8, "prompt-tokens": 192, "new-tokens": 1024, "steps": 2}
    for name, default in counts.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    device = choose_device(args.device)
    dtype = choose_dtype("auto", device)
    own, peer = (measure(side, args, device, dtype) for side in (ours, plain))
    ours_total, peers_total = (each["sampling_seconds"] + each["training_seconds"] for each in (own, peer))
    machine = {"device": torch.cuda.get_device_name() if device == "cuda" else "cpu", "dtype": dtype}
    print(
        json.dumps(
            vars(args)
            | machine
            | {"speed_ratio": round(peers_total / ours_total, 2), "verigrad": own, "transformers": peer}
        )
    )


if __name__ == "__main__":
    main()
