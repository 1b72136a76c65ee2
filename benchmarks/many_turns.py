"""How the time to play episodes and to train on them grows with their turns, beside the arithmetic that they need.

A random model plays groups of episodes in lockstep, and is told random tokens. The arithmetic is that of the matrix
products and of attention, if each token is computed once. The last line is JSON.
"""

import argparse
import json
import random
import time
from collections.abc import Sequence

from arithmetic import weight_counts
from random_models import SIZES, backward, learner_for, random_policy

from verigrad.model.fast.prefix_tree import PrefixTree
from verigrad.model.policy import Policy
from verigrad.model.sampler import Limits, LocalSampler, Request
from verigrad.types import Episode

_EXAMPLES, _QUESTION = 200, 30


def play(policy: Policy, args: argparse.Namespace, turns: int) -> list[Episode]:
    rng, sampler = random.Random(0), LocalSampler(policy, args.batch_tokens)

    def words(count: int) -> list[int]:
        return rng.choices(range(1000), k=count)

    examples = words(_EXAMPLES)
    requests = [Request((*examples, *words(_QUESTION)), args.group_size, seed) for seed in range(args.groups)]
    logprobs: list[list[float]] = [[] for _ in range(args.groups * args.group_size)]
    with sampler.holding():
        for _ in range(turns):
            groups = zip(requests, sampler.sample(requests, Limits(args.said)), strict=True)
            drawn = [(request.prompt_ids, each) for request, group in groups for each in group]
            texts = [(*before, *each.ids) for before, each in drawn]
            logprobs = [own + each.logprobs for own, (_, each) in zip(logprobs, drawn, strict=True)]
            requests = [Request((*text, *words(args.told)), 1, rng.getrandbits(32), known=len(text)) for text in texts]
    flags, start = (([True] * args.said + [False] * args.told) * turns)[: -args.told], _EXAMPLES + _QUESTION
    return [
        Episode(text[:start], text[start:], sampled=flags, sampler_logprobs=own, advantage=(-1) ** number)
        for number, (text, own) in enumerate(zip(texts, logprobs, strict=True))
    ]


def operations(policy: Policy, episodes: Sequence[Episode]) -> tuple[int, int]:
    """In playing, and in training."""
    tree, shape = PrefixTree(), policy.model.config
    for episode in episodes:
        tree.add([*episode.prompt_ids, *episode.completion_ids[:-1]])
    in_layers, in_head = weight_counts(policy.model)
    products = 2 * (len(tree) * in_layers + sum(len(episode.own_ids) for episode in episodes) * in_head)
    a_key = 4 * shape.num_hidden_layers * shape.num_attention_heads * shape.head_dim
    attention = (sum(tree.positions) + len(tree)) * a_key
    # The backward pass has one product for each with frozen weights, and two for each of attention's.
    return products + attention, 2 * products + 3 * attention


def measure(policy: Policy, args: argparse.Namespace, turns: int) -> dict[str, float]:
    learner = learner_for(policy, {"beta": 0})
    started = time.perf_counter()
    episodes = play(policy, args, turns)
    played = time.perf_counter()
    backward(learner, episodes, learner.budget.tokens)
    seconds = played - started, time.perf_counter() - played
    gigaflop = [count / 1e9 for count in operations(policy, episodes)]
    return {
        f"{part}_{unit}": round(value, 2)
        for unit, values in (("seconds", seconds), ("gigaflop", gigaflop))
        for part, value in zip(("playing", "training", "round"), (*values, sum(values)), strict=True)
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="135m")
    parser.add_argument("--turns", type=int, nargs=2, default=[3, 30])
    parser.add_argument("--groups", type=int, default=2)
    parser.add_argument("--group-size", type=int, default=8)
    parser.add_argument("--said", type=int, default=16, help="tokens that the model samples in a turn")
    parser.add_argument("--told", type=int, default=24, help="tokens that it is told after a turn")
    parser.add_argument("--batch-tokens", type=int, default=2**15)
    args = parser.parse_args()
    policy = random_policy(args.size, "cpu", "float32")
    # A smaller warm-up would leave the first timing to pay for fresh memory, which flatters the ratio.
    measure(policy, args, args.turns[0])
    few, many = (measure(policy, args, turns) for turns in args.turns)
    print(json.dumps({"few": few, "many": many, "growth": {name: round(many[name] / few[name], 1) for name in few}}))


if __name__ == "__main__":
    main()
