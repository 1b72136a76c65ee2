"""How memory and the host's time grow with the answers' length, on the CPU and on an emulated GPU.

Each case samples a group and computes its gradient in a process of its own, with the default token budgets. The host's
time is what is spent outside the model's arithmetic. The last line is JSON.
"""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from emulated_gpu import Usage, emulated_gpu
from random_models import SIZES, backward, learner_for, random_policy

from verigrad.model.budgets import batch_tokens
from verigrad.model.fast import compiled
from verigrad.model.policy import Policy
from verigrad.model.sampler import Limits, LocalSampler, Request
from verigrad.types import Episode
from verigrad.util.memory import peak_memory

_PROMPT = tuple(range(64))


def time_arithmetic(policy: Policy, usage: Usage) -> None:
    """On the CPU, that is the model's forward and backward passes, in C or in torch."""

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            started, result = time.perf_counter(), function(*args, **kwargs)
            usage.device_seconds += time.perf_counter() - started
            return result

        return call

    parts = (
        (policy.model, "forward"),
        (torch.autograd, "backward"),
        (compiled.library(), "forward"),
        (compiled.library(), "predict"),
    )
    for owner, name in parts:
        setattr(owner, name, timed(getattr(owner, name)))


def sample_and_train(policy: Policy, answers: int, length: int, usage: Usage) -> list[float]:
    """The host's seconds in each of the two."""
    learner = learner_for(policy, {"beta": 0}, sampler={"max_new_tokens": length})
    sampler = LocalSampler(policy, batch_tokens(policy, learner.config))
    started = time.perf_counter() - usage.device_seconds
    (group,) = sampler.sample([Request(_PROMPT, answers, seed=0)], Limits(length))
    sampled = time.perf_counter() - usage.device_seconds
    step = [
        Episode(_PROMPT, one.ids, sampler_logprobs=one.logprobs, advantage=(-1) ** n) for n, one in enumerate(group)
    ]
    backward(learner, step, learner.budget.tokens)
    return [sampled - started, time.perf_counter() - usage.device_seconds - sampled]


def measure(device: str, size: str, answers: int, length: int) -> dict[str, float]:
    with emulated_gpu() if device == "cuda" else nullcontext(Usage()) as usage:
        policy = random_policy(size, device, "float32")
        if device == "cpu":
            time_arithmetic(policy, usage)
        # What the libraries set up on their first use counts as the model's.
        sample_and_train(policy, 2, 2, usage)
        usage.reset()
        before = peak_memory(policy.model.device)
        sampling, training = sample_and_train(policy, answers, length, usage)
        return {
            "memory_mb": round((peak_memory(policy.model.device) - before) / 2**20, 1),
            "sampling_host_us_a_token": round(1e6 * sampling / (answers * length), 1),
            "training_host_us_a_token": round(1e6 * training / (answers * length), 1),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="small")
    parser.add_argument("--answers", type=int, default=4)
    parser.add_argument("--lengths", type=int, nargs=2, default=[400, 4000])
    parser.add_argument("--case", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.case:
        print(json.dumps(measure(args.case[0], args.size, args.answers, int(args.case[1]))))
        return
    results = {}
    for name, device in (("cpu", "cpu"), ("emulated_gpu", "cuda")):
        commands = ([sys.executable, *sys.argv, "--case", device, str(length)] for length in args.lengths)
        short, long = (json.loads(subprocess.check_output(command)) for command in commands)
        growth = {figure: round(long[figure] / short[figure], 2) if short[figure] else None for figure in short}
        results[name] = {"short": short, "long": long, "growth": growth}
    print(json.dumps(results))


if __name__ == "__main__":
    main()
