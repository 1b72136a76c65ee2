"""One optimiser step on made-up episodes, through the learner."""

import random
from unittest.mock import patch

import torch
from random_models import backward, learner_for
from tiny import EOS, take_gradient

from verigrad.types import Episode, Exchange

SAMPLER = {"temperature": 0.7, "max_new_tokens": 8}
GRPO = {"name": "grpo", "beta": 0.1}
DAPO = {"name": "dapo"}


def make_step(policy, question_lengths=(3, 110, 60)):
    """Uneven lengths, shared examples, equal completions, zero advantages, and ratios on both sides of the clip."""
    rng = random.Random(0)
    exchanges = []
    for length in question_lengths:
        prompt = [1, 40, EOS, 41, *rng.choices(range(50, 300), k=length)]
        completions = [[*rng.choices((7, 8), k=rng.randrange(8)), EOS] for _ in range(3)]
        exchanges += [Exchange(prompt, completion) for completion in (*completions, completions[0])]
    with torch.no_grad():
        logprobs = policy.score(exchanges, SAMPLER["temperature"]).logprobs.tolist()
    return [
        Episode(
            *exchange,
            group=index // 4,
            sampler_logprobs=[value + rng.uniform(-0.4, 0.4) for value in row[: len(exchange.completion_ids)]],
            advantage=0.0 if index % 5 == 4 else rng.gauss(),
        )
        for index, (exchange, row) in enumerate(zip(exchanges, logprobs, strict=True))
    ]


def gradient(policy, step, algorithm, *, fast=True, budget=10_000, **sections):
    """The policy's gradient and the step's figures, or None where the learner would take no step."""
    policy.fast = fast
    learner = learner_for(policy, algorithm, **{"sampler": SAMPLER} | sections)
    if not learner.algorithm.select(step):
        return None
    stats = backward(learner, step, budget)
    return take_gradient(policy), stats


def gradient_of(runtime, batch):
    """The gradient and the figures of the train stage's one step on a batch. The step is not taken."""
    optimizer = runtime.learner.optimizer
    with patch.object(optimizer, "step", return_value={}):
        (update,) = runtime.stages.train(runtime, 1, batch).to_pylist()
    gradient = torch.cat([parameter.grad.flatten() for parameter in optimizer.parameters.values()])
    figures = {name: torch.tensor(value) for name, value in update.items() if isinstance(value, float)}
    return {"gradient": gradient, **figures}
